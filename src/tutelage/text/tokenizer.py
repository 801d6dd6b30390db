"""A model's tokenizer, with a way to keep a special token's spelling as plain text."""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers
from tokenizers import AddedToken, Encoding, decoders, normalizers

_BLOCK = 2**16  # characters


class Tokenizer:
    """`settings` is tokenizer_config.json, with each named token (`eos_token`, ...) as a string.

    Special tokens are matched in the raw text, before it is normalized. So `guard` breaks a spelling up with a
    random word that no text holds, and the normalizer takes that word out again: the text around it is untouched.
    """

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._backend, self._normalizer, self._word = backend, backend.normalizer, uuid.uuid4().hex
        backend.no_padding()
        backend.no_truncation()
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(self._word, ""), *filter(None, [self._normalizer])]
        )
        for token in self._added.values():
            if token.normalized and not is_spacing(token.content):
                flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])

    @property
    def _added(self) -> dict[int, AddedToken]:
        return self._backend.get_added_tokens_decoder()

    def definition(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer as other programs should load it."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.normalizer = self._normalizer
        return backend

    def with_special(self, spellings: Sequence[str], **settings: Any) -> "Tokenizer":
        backend = self.definition()
        backend.add_special_tokens(list(spellings))
        return Tokenizer(backend, self.settings | settings)

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are matched whole, special or not."""
        return {token.content: id_ for id_, token in self._added.items()}

    @cached_property
    def special(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._added.items() if token.special}

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def guard(self, spellings: Iterable[str]) -> Callable[[str], str]:
        """A function that marks a text so that `encode` reads these spellings in it as ordinary characters."""
        starts = re.compile(f"(?={any_of(spellings)})(.)", re.DOTALL)
        return lambda text: starts.sub(lambda found: found[1] + self._word, text)

    @property
    def nothing(self) -> str:
        """A non-empty string that encodes to no tokens, for templates that refuse empty content."""
        return self._word

    def encode(self, text: str, *, with_start: bool = False) -> Encoding:
        """`with_start` adds what the model expects around a document, such as BOS. A chat template adds its own."""
        return self._backend.encode_batch([text], add_special_tokens=with_start)[0]  # encode_batch releases the GIL

    def ids(self, text: str) -> list[int]:
        return self.all_ids([text])[0]

    def ids_within(self, text: str) -> list[int]:
        """The ids of a text that continues another, without the prefix space that some tokenizers add."""
        if not self.adds_space:
            return self.ids(text)
        lead, parts = len(self.ids("\n")), filter(None, re.split(f"({any_of(self.added)})", text))
        return [
            id_
            for part in parts
            for id_ in ([self.added[part]] if part in self.added else self.ids("\n" + part)[lead:])
        ]

    def all_ids(self, texts: list[str]) -> list[list[int]]:
        """The same ids as `encode`, but faster, since no offsets are computed."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a text has over twice this many tokens. It stops early, to bound time and memory on a huge text."""
        blocks = (len(self.ids(text[start : start + _BLOCK])) for start in range(0, len(text), _BLOCK))
        return len(text) > _BLOCK and any(seen > 2 * tokens for seen in accumulate(blocks))

    def spelling(self, token: int) -> str:
        """A token as the vocabulary writes it. A model may have more rows than its tokenizer has tokens."""
        return self._backend.id_to_token(token) or ""

    @cached_property
    def byte_level(self) -> bool:
        """Whether tokens are spelled in GPT-2's byte alphabet. If not, they are SentencePiece's."""
        return isinstance(self._backend.decoder, decoders.ByteLevel)

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text's first word gets a space before it."""
        return self.decode(self.ids("a")) == " a"

    def bytes_of(self, token: int) -> bytes:
        """A token's UTF-8 bytes, which may be only a part of a character."""
        spelling = self.spelling(token)
        if spelling in self.added and (self.byte_level or not is_spacing(spelling)):
            return spelling.encode()
        if self.byte_level:
            return bytes(_BYTE_OF[character] for character in spelling)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace("▁", " ").encode()

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of some tokens, special ones included."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")


def is_spacing(spelling: str) -> bool:
    """Gemma lists runs of spaces and of line breaks among its added tokens. They are text, and mark nothing."""
    return not spelling.replace("▁", " ").strip()


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression for any of these strings, longest first."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


# The byte alphabet: a byte that prints in Latin-1 stands for itself, and the others are numbered from U+0100.
_UNPRINTED = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTED)}
