"""A tokenized corpus on disk, read as shuffled rows of equal length, in constant memory."""

import math
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from tutelage.batch import Example
from tutelage.data.corpus import Chunk, Corpus
from tutelage.errors import UserError
from tutelage.formats.files import atomic_write, check_version, read_json, write_json
from tutelage.text.chat import ChatEncoder

FORMAT_VERSION = 1
SHARD_TOKENS = 2**22
_BATCH_CHARACTERS = 2**19


class Shards:
    """Files of `SHARD_TOKENS` tokens. The index is written last, so shards with an index are complete and reused."""

    def __init__(self, folder: Path, name: str, corpus: Corpus, encoder: ChatEncoder) -> None:
        self._folder, self._name = folder, name
        if not (index := read_json(path := folder / f"{name}.json")):
            tokens = self._write(corpus, encoder)
            index = {"format_version": FORMAT_VERSION, "shard_tokens": SHARD_TOKENS, "tokens": tokens}
            write_json(path, index)
        check_version(path, index["format_version"], FORMAT_VERSION)
        self.tokens, self._size = index["tokens"], index["shard_tokens"]

    def read(self, start: int, stop: int) -> list[int]:
        tokens: list[int] = []
        for number in range(start // self._size, (stop - 1) // self._size + 1):
            first = number * self._size
            tokens += np.load(self._path(number), mmap_mode="r")[max(0, start - first) : stop - first].tolist()
        return tokens

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number:05}.npy"

    def _write(self, corpus: Corpus, encoder: ChatEncoder) -> int:
        dtype, total = np.uint16 if encoder.tokenizer.size <= 2**16 else np.uint32, 0
        stream = _tokens(corpus, encoder)
        while len(shard := np.fromiter(islice(stream, SHARD_TOKENS), dtype)):
            with atomic_write(self._path(total // SHARD_TOKENS)) as partial, partial.open("wb") as file:
                np.save(file, shard)
            total += len(shard)
        return total


def _tokens(corpus: Corpus, encoder: ChatEncoder) -> Iterator[int]:
    start, end, opens, done = encoder.raw("a")[0], encoder.end_of_text, True, 0
    with corpus.reporter.progress("Tokenizing, in kB", corpus.size // 1000) as show:
        for batch in _batches(corpus):
            for chunk, tokens in zip(batch, encoder.texts([chunk.text for chunk in batch]), strict=True):
                yield from start * opens + tokens + [end] * chunk.last
                opens, done = chunk.last, done + len(chunk.text.encode())
            show(min(done, corpus.size) // 1000, "")


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + len(chunk.text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


class PackedRows:
    """Rows overlap by a token, so that each token is predicted once. They run on from one document into the next."""

    def __init__(self, shards: Shards, length: int, seed: int) -> None:
        self._shards, self._stride, self._seed = shards, length - 1, seed
        self.count = self._all = math.ceil((shards.tokens - 1) / self._stride)
        self._held = 0
        if self.count < 1:
            raise UserError("The files hold no text.")

    def hold_out(self, count: int) -> list[Example]:
        """Set aside random rows, which `take` will never return."""
        self._held, self.count = count, self.count - count
        return [self._row(position) for position in range(count)]

    def limit(self, most: int | None) -> int:
        self.count = min(self.count, most or self.count)
        return self.count

    def take(self, epoch: int, indices: Iterable[int]) -> list[Example]:
        return [self._row(self._held + _permute(position, self.count, f"{self._seed} {epoch}")) for position in indices]

    def _row(self, position: int) -> Example:
        start = self._stride * _permute(position, self._all, f"{self._seed}")
        tokens = self._shards.read(start, min(start + self._stride + 1, self._shards.tokens))
        return Example(tokens, list(range(1, len(tokens))))


def _permute(position: int, count: int, seed: str) -> int:
    """A seeded permutation of range(count) with no table: a bit mixer, with cycle walking to stay in range."""
    rng, bits = random.Random(seed), max(2, (count - 1).bit_length())
    rounds = [(rng.getrandbits(bits) | 1, rng.getrandbits(bits)) for _ in range(4)]
    while True:
        for factor, offset in rounds:
            position = (position * factor + offset) % 2**bits
            position ^= position >> bits // 2
        if position < count:
            return position
