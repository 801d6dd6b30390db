"""Checks the preference data in a row: rankings, and good or bad labels."""

import reprlib

from tutelage.data.names import thumb
from tutelage.data.records import Record, is_blank
from tutelage.errors import UserError
from tutelage.text.messages import Message


def as_ranking(prompt: list[Message], candidates: list[list[Message]]) -> tuple[list[Message], tuple[str, ...]]:
    """The prompt, and the different answers to it. A candidate may repeat the prompt, or be all that gives it."""
    *context, _ = candidates[0]
    for *before, answer in candidates:
        if before != context:
            raise UserError("the conversations differ before their last turn, so they do not answer one prompt")
        if answer["role"] != "assistant" or not is_text_answer(answer):
            raise UserError("each answer that is compared must be an assistant turn with text and no tool call")
    answers = tuple(dict.fromkeys(turns[-1]["content"] for turns in candidates))
    if len(answers) < 2:
        raise UserError("the answers are the same, so neither is better")
    if all(turn["role"] == "assistant" for turn in context):
        context = prompt + context
    elif prompt[:1] and prompt[0]["role"] == "system" != context[0]["role"]:
        context = [prompt[0], *context]
    if context and context[-1]["role"] == "assistant":
        raise UserError("the prompt ends on an assistant turn, so the answers have nothing to reply to")
    return context, answers


def as_thumb(record: Record, column: str, answer: Message) -> bool:
    if (label := thumb(value := record.get(column))) is None:
        raise UserError(f"{column} must be true/false, 1/0, up/down or good/bad, not {reprlib.repr(value)}")
    if not is_text_answer(answer):
        raise UserError("the answer that is labelled must have text and no tool call")
    return label


def is_text_answer(answer: Message) -> bool:
    return "tool_calls" not in answer and not is_blank(answer["content"])
