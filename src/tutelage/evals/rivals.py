"""A TF-IDF classifier: the cheap rival that a model of labels or stock replies has to beat.

scikit-learn takes a second to import, so each function imports what it needs.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from tutelage.data.rows import Row
from tutelage.data.task_kind import final_answer

MAX_CHARACTERS = 2_000  # of a prompt; each costs several n-grams


def prompt_text(row: Row) -> str:
    """What the user said before the last answer. A long prompt keeps its start and its end."""
    text = "\n".join(message["content"] for message in row.prompt if message["role"] == "user")
    return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"


def vectorizer() -> Any:
    """TF-IDF of character n-grams, which also suit scripts that have no spaces."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)


def tfidf_answers(train: Sequence[Row], asked: Sequence[Row]) -> list[str]:
    """For each asked row, the answer of `train` that a linear SVM picks. It is "" if there is nothing to learn from."""
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    train = [row for row in train if final_answer(row) and prompt_text(row).strip()]
    answers = list(map(final_answer, train))
    if len(set(answers)) < 2 or not asked:
        return [answers[0] if answers else ""] * len(asked)
    with warnings.catch_warnings(action="ignore"):  # about having many classes with few rows each
        classifier = make_pipeline(vectorizer(), LinearSVC(random_state=0)).fit(list(map(prompt_text, train)), answers)
    return classifier.predict(list(map(prompt_text, asked))).tolist()
