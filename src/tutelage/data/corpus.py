"""Text for pretraining, a block at a time, so that memory does not grow with the files."""

import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tutelage.console import SILENT, Reporter, count
from tutelage.data.account import announce
from tutelage.data.columns import header_names, parse_column_map
from tutelage.data.file_types import OLE, ZIP, check_type
from tutelage.data.files import GZIP, decoding, detect_encoding, suffix_of
from tutelage.data.hub import Split, fetch, on_hub
from tutelage.data.json_files import read_json
from tutelage.data.limits import MAX_LINE
from tutelage.data.reader import MAX_ROW, read, rows_of
from tutelage.data.records import Source
from tutelage.data.rows import Row
from tutelage.data.stages import TEXTS
from tutelage.errors import UserError
from tutelage.options import ReadOptions

BLOCK = 2**16  # characters
ROWS = 1024  # read at a time from a data set on the Hub
HEAD = 2**22  # bytes at the start of a file in which its type and encoding are looked for
_TEXT, _LINES = (".txt", ".md", ".raw", ""), (".jsonl", ".ndjson")
_SKIPPED = re.compile(r"\..*|.*\.private")  # hidden files, and the folder in which a run keeps its shards
_WHOLE = ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods"


class Chunk(NamedTuple):
    text: str
    last: bool  # whether it ends its document


class Corpus:
    """A text file is one document, and so is a row of any other file."""

    def __init__(
        self, paths: Sequence[str | Path], options: ReadOptions, reporter: Reporter = SILENT, but: Path | None = None
    ) -> None:
        """A folder stands for its files, other than those under `but`."""
        if not paths:
            raise UserError("No text was given. Name files or a folder.")
        self._options, self.reporter, self._announced = options, reporter, set[int]()
        self.files = [file for path in paths for file in _files(path, but, reporter)]
        self.size = sum(file.size if isinstance(file, Split) else file.stat().st_size for file in self.files)

    def hashes(self) -> dict[str, str]:
        found = {}
        for file in self.files:
            if isinstance(file, Split):
                found[file.pinned] = file.digest()
                continue
            with file.open("rb") as opened:
                found[str(file)] = hashlib.file_digest(opened, "sha256").hexdigest()
        return found

    def __iter__(self) -> Iterator[Chunk]:
        for number, file in enumerate(self.files):
            quiet = number in self._announced
            try:
                yield from self._rows(file.parts(ROWS), quiet) if isinstance(file, Split) else self._pieces(file, quiet)
            except (OSError, EOFError, zlib.error) as error:
                raise UserError(f"{file} cannot be read: {error}") from None
            self._announced.add(number)

    def _pieces(self, file: Path, quiet: bool) -> Iterator[Chunk]:
        options, suffix = self._options, suffix_of(file.name)
        with file.open("rb") as raw:
            binary = gzip.open(raw) if raw.peek(2).startswith(GZIP) else raw  # noqa: SIM115
            head = binary.read(HEAD)
            if suffix in _WHOLE or head.startswith((ZIP, OLE)) or (suffix in _LINES and len(head) < HEAD):
                dataset = read([file], TEXTS, **options.reading)
                yield from _row_pieces((dataset if quiet else announce(dataset, self.reporter)).rows)
                return
            check_type(file.name, head)
            binary.seek(0)
            encoding = options.encoding or detect_encoding(file.name, head or b" ")
            with decoding(file.name, encoding):
                text = io.TextIOWrapper(binary, "utf-8" if encoding == "ascii" else encoding)  # the rest may not be
                yield from self._rows(self._lines(file, text), quiet) if suffix in _LINES else _blocks(text)

    def _lines(self, file: Path, text: io.TextIOWrapper) -> Iterator[Source]:
        known, lines_before = header_names(parse_column_map(self._options.columns)), 0
        while block := text.read(BLOCK):
            source = Source(file.name, lines_before=lines_before)
            if len(rest := text.readline(MAX_LINE)) == MAX_LINE:
                line = source.place(block.count("\n") + 1)
                raise UserError(f"{line}: a line may have {MAX_LINE:,} characters. Split it, or save the text as .txt.")
            block += rest
            read_json(source, block, known, by_line=True)
            yield source
            lines_before += block.count("\n")

    def _rows(self, parts: Iterator[Source], quiet: bool) -> Iterator[Chunk]:
        choice, left_out, first = parse_column_map(self._options.columns), 0, None
        for source in parts:
            yield from _row_pieces(rows_of(source, choice, TEXTS)[0])
            left_out += len(source.unusable)
            first = first or next(iter(source.unusable), None)
        if first and not quiet:
            self.reporter.say(f"Left out: {count(left_out, 'row')}, the first at {first.place}: {first.reason}")


def _files(name: str | Path, but: Path | None, reporter: Reporter) -> Sequence[Path | Split]:
    if on_hub(name):
        return [fetch(name, reporter, in_memory=False)]
    path = Path(name).expanduser().resolve()
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path}: no such file or folder. Check the path.")
        return [path]
    visible = (file for file in path.rglob("*") if not any(map(_SKIPPED.fullmatch, file.relative_to(path).parts)))
    files = sorted(file for file in visible if file.is_file() and but not in file.parents)
    if not (known := [file for file in files if suffix_of(file.name) in _TEXT + _LINES + _WHOLE]):
        raise UserError(f"{path} holds no text: no .txt, .md or .jsonl file, and no table.")
    if others := sorted({file.suffix for file in set(files) - set(known)}):
        reporter.say(
            f"{path}: {count(len(files) - len(known), 'file')} not read ({', '.join(others)}). Name any that hold text."
        )
    return known


def _row_pieces(rows: list[Row]) -> Iterator[Chunk]:
    for text in (row.text or "" for row in rows):
        yield from _blocks(io.StringIO(text)) if len(text) > MAX_ROW else [Chunk(text, True)]


def _blocks(text: io.TextIOBase) -> Iterator[Chunk]:
    """Cut a document into blocks that end at a line break, unless the line is longer than a block."""
    block = text.read(BLOCK).removeprefix("\ufeff")
    while block:
        block, following = block + text.readline(BLOCK), text.read(BLOCK)
        yield Chunk(block, not following)
        block = following
