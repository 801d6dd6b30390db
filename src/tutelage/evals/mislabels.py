"""Finds labels that the other rows speak against, as in confident learning (Northcutt, Jiang and Chuang, 2021).

Each row is predicted by a kernel ridge regression on all the others, which costs one matrix inverse for all rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from tutelage.evals.rivals import vectorizer

BLOCK = 2_500  # rows that are judged together; memory grows with its square
HAND = 10  # rows of a label that go to a block together
MIN_ROWS = 3  # of a label, for its rows to be judged by each other
RIDGE, WORD_SHARE = 4.0, 0.3  # the rest of the kernel is character n-grams
MIN_EVIDENCE = 3  # nats by which the predictions must beat the labels' frequencies
NOISE_RATES = 0.02, 0.05, 0.1, 0.2  # never 0, so that a single wrong label is found


def judge_labels(texts: Sequence[str], labels: Sequence[str]) -> Iterator[list[tuple[int, float, str]]]:
    """A block at a time, each row's index, the chance that its label is wrong, and the label that fits it best.

    No row is judged if there are too few, or their wording says nothing of their labels.
    """
    for block in _blocks(labels):
        counts = Counter(labels[i] for i in block)
        names = [name for name, count in counts.items() if count >= MIN_ROWS]
        if len(names) < 2:
            continue
        given = np.array([labels[i] for i in block], dtype=object)[:, None] == np.array(names, dtype=object)
        scores = _leave_one_out([*(texts[i] for i in block), *names], np.vstack([given, np.eye(len(names))]))
        scores = scores[: len(block)]
        wrong, judged = np.zeros(len(block)), given.any(1)
        if (chances := _chance_wrong(scores[judged], given[judged])) is None:
            continue
        wrong[judged] = chances
        yield list(zip(block, wrong.tolist(), (names[best] for best in scores.argmax(1)), strict=True))


def _blocks(labels: Sequence[str]) -> list[list[int]]:
    """The rows' indices, dealt out in hands of one label, so that every row has peers however many labels there are."""
    by_label, blocks = defaultdict(list), math.ceil(len(labels) / BLOCK)
    for i, label in enumerate(labels):
        by_label[label].append(i)
    hands = [own[start::n] for own in by_label.values() for n in [max(1, len(own) // HAND)] for start in range(n)]
    return [list(chain(*hands[start::blocks])) for start in range(blocks)]


def _leave_one_out(texts: list[str], targets: np.ndarray) -> np.ndarray:
    """Each text's targets (texts, labels) as the others predict them, less their mean."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    # The pattern's ^ gives every text a token, so that the vocabulary is never empty.
    words = TfidfVectorizer(token_pattern=r"[^\W_]+|^", ngram_range=(1, 2), sublinear_tf=True)
    kernel = RIDGE * np.eye(len(texts))
    for share, features in (WORD_SHARE, words), (1 - WORD_SHARE, vectorizer()):
        vectors = features.fit_transform([text.replace("_", " ") for text in texts])
        kernel += share * (vectors @ vectors.T).toarray()
    inverse, targets = np.linalg.inv(kernel), targets - targets.mean(0)
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def _chance_wrong(scores: np.ndarray, given: np.ndarray) -> np.ndarray | None:
    """The posterior that a label was flipped, with the noise rate and the softmax's scale of highest likelihood.

    Both arrays are (rows, labels). A label shares the scores of those like it, since a classifier that confuses two
    similar labels is no evidence against either.
    """
    from sklearn.utils.extmath import softmax

    labels, spread = given.shape[1], scores.std(0) + 1e-6  # scores are all 0 if no two texts share an n-gram
    correlation = np.cov((scores / spread).T)
    scores = scores / np.sqrt(spread) @ (correlation.clip(0) + np.eye(labels) / 2)
    scores, prior, fits = scores / (scores.std() + 1e-6), np.log(given.mean(0)), []
    for scale in np.geomspace(0.05, 10, 24):
        own = softmax(scale * scores + prior)[given]
        for rate in NOISE_RATES:
            flipped = rate * (1 - own) / (labels - 1)
            fits.append((flipped, flipped + (1 - rate) * own))
    flipped, either = max(fits, key=lambda fit: np.log(fit[1]).sum())
    return flipped / either if np.log(either).sum() > (given @ prior).sum() + MIN_EVIDENCE else None
