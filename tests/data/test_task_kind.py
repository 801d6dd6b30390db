import pytest
from tiny import chat

from tutelage.data.rows import Row
from tutelage.data.task_kind import task_kind

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["card_arrival", "Lost card", "refund?"] * 3, "labels"),
        (["正面", "负面"] * 3, "labels"),
        (["We open at nine.", "Scan the code."] * 3, "stock replies"),
        (["我们九点开门。", "请扫码。"] * 3, "stock replies"),
        ([f'{{"days": {days}}}' for days in range(6)], "JSON records"),
        (['{"label": "good"}', '{"label": "bad"}'] * 3, "JSON records"),
        ([str(number) for number in range(6)], "free text"),
        (["Sorry, no.", "Sorry, no.", "It is blue.", "It is far.", "It is old."], "free text"),
        ([CALL, CALL, "Hello!", "Hello!"], "tool calls"),
    ],
)
def test_the_answers_show_the_kind_of_task(answers, kind):
    chats = [[*chat("Well?"), answer] if answer is CALL else chat("Well?", answer) for answer in answers]
    assert task_kind([Row("", messages, None, None, {}) for messages in chats]) == kind


def test_plain_text_is_free_text():
    assert task_kind([Row("", [], None, "Once upon a time", {})] * 3) == "free text"
