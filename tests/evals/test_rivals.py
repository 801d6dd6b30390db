import pytest

from tutelage.data.rows import Row
from tutelage.evals.rivals import tfidf_answers


def rows(*pairs):
    turns = (
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}] for prompt, answer in pairs
    )
    return [Row("", messages, None, None, {}) for messages in turns]


@pytest.mark.parametrize(
    "train, asked",
    [
        (["Refund my order", "I want a refund", "Reset my password", "Lost password"], ["REFUNDS?", "pasword help"]),
        (["我要退款", "请给我退款吧", "忘记密码了", "怎么修改密码"], ["退款多久到账", "密码不对"]),
    ],
)
def test_new_prompts_get_the_label_of_like_ones(train, asked):
    labelled = rows(*zip(train, ["money", "money", "login", "login"], strict=True))
    assert tfidf_answers(labelled, rows(*((prompt, "?") for prompt in asked))) == ["money", "login"]


def test_too_little_to_learn_from():
    asked = rows(("Hello", "a"), ("", "b"))
    assert tfidf_answers([], asked) == ["", ""]
    assert tfidf_answers(rows(("Hi", "only"), (" ", "blank")), asked) == ["only", "only"]
    assert tfidf_answers(rows(("Hi", "a"), ("Bye", "b")), []) == []
