"""Incremental detokenization: the streamed pieces join to exactly the whole answer."""

import codecs
from collections.abc import Collection, Sequence

from tutelage.text.holdback import Holdback
from tutelage.text.thoughts import ThoughtReader
from tutelage.text.tokenizer import Tokenizer


class StreamDecoder:
    """Holds back the bytes of an unfinished character, and any text that may yet become a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        spaced: bool = False,
        shown: Collection[str] = (),
        thoughts: ThoughtReader | None = None,
    ) -> None:
        """`spaced` says that the answer's first word comes with a space that belongs to the template."""
        self._tokenizer, self._spaced, self._shown = tokenizer, spaced, shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text, self._thoughts = Holdback(stops), thoughts

    @property
    def stopped(self) -> bool:
        return self._text.found is not None

    @property
    def thought(self) -> str:
        """What the model has thought so far. It is no part of the text, so no stop string ends it."""
        return self._thoughts.text if self._thoughts else ""

    @property
    def thinking(self) -> bool:
        return bool(self._thoughts and self._thoughts.thinking)

    def push(self, token: int) -> str:
        """The text that can be sent now that this token has come. Special tokens have none, unless they are `shown`."""
        spelling = self._tokenizer.spelling(token)
        if self._thoughts and self._thoughts.awaits(spelling):
            text = self._release(self._utf8.decode(b"", final=True), final=False)
            self._thoughts.mark(spelling)
            return text
        if spelling in self._tokenizer.special and spelling not in self._shown:
            return ""
        return self._release(self._utf8.decode(self._tokenizer.bytes_of(token)), final=False)

    def finish(self) -> str:
        """Flushes the text that was held back."""
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        new = self._thoughts.push(new, final=final) if self._thoughts else new
        if self._spaced and new:
            new, self._spaced = new.removeprefix(" "), False
        return "" if self.stopped else self._text.push(new, final=final)
