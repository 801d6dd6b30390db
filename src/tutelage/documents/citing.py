"""What an answer from passages rests on: the sentence that holds it, and its sources.

A tuned model writes only the few words of the answer, and the sentence is looked up. Left to write that too, a small
model often quotes the wrong one, or makes one up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tutelage.documents.passages import Passage
from tutelage.documents.prompt import DECLINE, declines, question_in
from tutelage.documents.spans import contains, quotation, words
from tutelage.formats.hub import Source
from tutelage.formats.record import read_record
from tutelage.text.messages import Message

_BEFORE_QUOTE = ': "'


def quote_for(answer: str, question: str, passages: Sequence[Passage]) -> str:
    """What to put after an answer. It is empty if no passage holds the answer, or the quote would only repeat it."""
    quote = quotation("\n".join(passage.text for passage in passages), question, answer)
    return f'{_BEFORE_QUOTE}{quote}"' if quote and words(quote) != words(answer) else ""


@dataclass(frozen=True)
class Citations:
    decline: str = DECLINE  # the words in which the model was taught to decline
    adds_quotes: bool = False

    @classmethod
    def of(cls, model: Source) -> Self:
        record = read_record(model.folder)
        return cls((record.get("options", {}).get("decline") or DECLINE).strip(), bool(record.get("reads_documents")))

    def quote(self, messages: Sequence[Message], passages: Sequence[Passage], answer: str) -> str:
        """`quote_for` a finished answer to these messages, if the model is one that needs it."""
        if not (self.adds_quotes and passages) or contains(answer, self.decline):
            return ""
        asked = next(turn["content"] for turn in reversed(messages) if turn["role"] == "user")
        return quote_for(answer, question_in(asked), passages)

    def sources(self, passages: Sequence[Passage], answer: str) -> list[Passage]:
        """The passages that an answer quotes. If it quotes none, all that the model read, unless it declines."""
        quote = answer.partition(_BEFORE_QUOTE)[2] or answer
        if not contains(answer, self.decline) and (quoted := [own for own in passages if contains(own.text, quote)]):
            return quoted
        return [] if declines(answer, self.decline) else list(passages)
