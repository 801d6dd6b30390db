"""Decides whether to train with thinking on: as `--thinking` says, or else by whether the rows have thoughts."""

from dataclasses import replace

from tutelage.console import Reporter, count
from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.options import Thinking
from tutelage.text.chat import ChatEncoder
from tutelage.text.thoughts import ThoughtFormat, separated


def choose_thinking(
    encoder: ChatEncoder, rows: list[Row], wanted: Thinking | None, reporter: Reporter
) -> Thinking | None:
    """None leaves the template as it is. Says what was chosen, and what that does to the rows."""
    if not (form := encoder.thought_format):
        if wanted == "on":
            raise UserError("--thinking on needs a model whose chat template can think, such as Qwen3. Leave it out.")
        if lost := sum(bool(row.thoughts) or any("reasoning_content" in m for m in row.messages) for row in rows):
            reporter.say(
                f"This model cannot think, so it learns only the answers of {count(lost, 'row')} with thoughts."
            )
        return None
    answered = [with_thoughts_apart(row, form) for row in rows if row.messages and row.kind != "prompt"]
    thoughtful = sum(map(_has_thought, answered))
    if not (wanted or answered):
        return None
    thinking = wanted or ("on" if thoughtful else "off")
    found = f": {thoughtful:,} of {count(len(answered), 'row')} have thoughts" if answered else ""
    reporter.say(f"Thinking is {thinking}{found}{', which are left out' if thoughtful and thinking == 'off' else ''}.")
    return thinking


def with_thoughts_apart(row: Row, form: ThoughtFormat | None) -> Row:
    """Moves any thought that opens an assistant message to its `reasoning_content`, if the model can think."""
    return replace(row, messages=[separated(message, form) for message in row.messages]) if form else row


def _has_thought(row: Row) -> bool:
    ranked = (separated({"role": "assistant", "content": answer}) for answer in row.ranked)
    return bool(row.thoughts) or any("reasoning_content" in turn for turn in [*row.messages, *ranked])
