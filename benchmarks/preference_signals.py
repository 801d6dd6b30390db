"""What predicts the raters' choices in qa_feedback, and so how much a reward model has to go on.

Each predictor is a logistic regression on the difference between two answers' features. It is scored in five folds, on
questions that it was not fitted to.
"""

import json
import re
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import scale

import tutelage
from tutelage.evals.intervals import clustered_proportion, wins
from tutelage.options import DEFAULT_MODEL

READ_QUESTIONS = 160  # that the model reads, at about 1,000 tokens each
SURPRISING = -5  # a log-probability


def _answers(row: dict) -> list[str]:
    return [row[f"prediction {number}"] for number in range(1, 5)]


def _passages(row: dict) -> str:
    return "\n\n".join(" ".join(sentences) for sentences in row["passages"])


def _ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return list(zip(*(words[start:] for start in range(n)), strict=False))


def _covered(text: str, source: str, n: int) -> float:
    """The share of a text's n-grams that are also in `source`."""
    own, known = _ngrams(text, n), set(_ngrams(source, n))
    return sum(ngram in known for ngram in own) / max(1, len(own))


def _copied(rows: list[dict]) -> np.ndarray:
    return scale([[_covered(answer, _passages(row), n) for n in (1, 2, 4)] for row in rows for answer in _answers(row)])


def _show(title: str, rows: list[dict], features: np.ndarray) -> None:
    """`features` has a line for each answer of each row."""
    better, worse, questions = np.array(
        [
            (4 * number + pair[winner - 1], 4 * number + pair[2 - winner], number)
            for number, row in enumerate(rows)
            for pair, winner in zip(combinations(range(4), 2), row["preference"], strict=True)
            if winner
        ]
    ).T
    gaps, results = features[better] - features[worse], defaultdict(list)
    for train, test in GroupKFold(5, shuffle=True, random_state=0).split(gaps, groups=questions):
        both_ways = np.vstack([gaps[train], -gaps[train]]), [1] * len(train) + [0] * len(train)
        margins = LogisticRegression(fit_intercept=False).fit(*both_ways).decision_function(gaps[test])
        for question, margin in zip(questions[test], margins, strict=True):
            results[question].append(wins(margin, 0))
    share, interval = clustered_proportion(list(results.values())).cells(".1%")
    print(f"| {title} | {len(gaps):,} | {share} ({interval}) |", flush=True)


def _rows(data: Path) -> list[dict]:
    return json.loads((data / "qa_feedback/dev_feedback.json").read_bytes())


def measure(data: Path) -> None:
    rows = _rows(data)
    answers = [(row, answer) for row in rows for answer in _answers(row)]
    length = scale([[np.log1p(len(answer))] for _, answer in answers])
    words = TfidfVectorizer(min_df=2).fit_transform(answer for _, answer in answers).toarray()
    copied = _copied(rows)
    correct = scale([[_covered(row["gold"], answer, 1), _covered(answer, row["gold"], 1)] for row, answer in answers])
    print("| Features | Pairs | Agreement |\n|---|---|---|")
    _show("Length", rows, length)
    _show("TF-IDF of the answer's words", rows, words)
    _show("N-grams that the passages have", rows, copied)
    _show("Those, and words shared with the reference answer", rows, np.hstack([copied, correct]))
    _show("Which of the four places in the file the answer has", rows, np.tile(np.eye(4), (len(rows), 1)))


def with_the_model(data: Path) -> None:
    """What the default model makes of each answer once it has read the passages."""
    rows, llm, features = _rows(data)[:READ_QUESTIONS], tutelage.load(DEFAULT_MODEL), []
    for row in rows:
        asked = [{"role": "user", "content": f"{_passages(row)}\n\nAnswer from these passages: {row['question']}"}]
        for own in map(np.array, llm.engine.score([llm.encoder.continuation(asked, each) for each in _answers(row)])):
            features.append([own.mean(), own.min(), own[-1], np.mean(own < SURPRISING), np.log(len(own))])
    copied, read = _copied(rows), scale(features)
    print("| Features | Pairs | Agreement |\n|---|---|---|")
    _show("N-grams that the passages have", rows, copied)
    _show("The model's log-probabilities, given the passages", rows, read)
    _show("Both", rows, np.hstack([copied, read]))
