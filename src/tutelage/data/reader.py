"""The one reader: files become records, columns get their meanings, and records become rows."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tutelage.console import SILENT, Reporter
from tutelage.data.account import describe
from tutelage.data.api_logs import join_batches
from tutelage.data.columns import ColumnMap, Layout, find_layout, header_names, named_columns, parse_column_map
from tutelage.data.files import read_bytes, read_source
from tutelage.data.foreign import convert, gather_trees
from tutelage.data.hub import fetch, on_hub
from tutelage.data.logs import gather_log
from tutelage.data.names import normalize_name
from tutelage.data.nested import lookup
from tutelage.data.records import Record, Source, flattened
from tutelage.data.row_maker import RowMaker
from tutelage.data.rows import Dataset, Kind, Row, Unusable
from tutelage.data.stages import TEXTS, wrong_kind_reason
from tutelage.errors import UserError

MAX_ROW = 2_000_000  # characters: twice a context of 256,000 tokens. Tokenizing takes hundreds of bytes for each.


def read(
    paths: Sequence[str | Path],
    kinds: tuple[Kind, ...] = (),
    reporter: Reporter = SILENT,
    *,
    columns: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read every row of the files or Hub sets. A bad row is listed as unusable; no usable row is a `UserError`.

    If `kinds` are given, a row of another kind is unusable too.
    """
    if not paths:
        raise UserError("No data file was given. Name one, such as train.csv.")
    choice = parse_column_map(columns)
    files = [Path(path).expanduser() for path in paths]
    namesakes = Counter(file.name for file in files)
    dataset, sources = Dataset([], [], [], {}), []
    for file in files:
        if on_hub(file):
            split = fetch(file, reporter, in_memory=True)
            [source], dataset.hashes[split.pinned] = split.parts(), split.digest()
        else:
            data = read_bytes(file)
            name = file.name if namesakes[file.name] == 1 else str(file)
            source = read_source(name, data, header_names(choice), sheet, encoding)
            dataset.hashes[str(file.resolve())] = hashlib.sha256(data).hexdigest()
        sources.append(source)
    joined = join_batches(sources)
    for source in sources:
        if not choice:
            gather_trees(source)
            gather_log(source)
        rows, layouts = rows_of(source, choice, kinds)
        source.unusable.sort(key=lambda row: position(row.place))
        if not rows and source not in joined:
            raise _nothing_usable(source)
        dataset.rows.extend(rows)
        dataset.unusable.extend(source.unusable)
        dataset.understood.extend(describe(source, layouts))
    return dataset


def rows_of(source: Source, choice: ColumnMap, kinds: tuple[Kind, ...]) -> tuple[list[Row], Counter[Layout]]:
    originals = _convert(source, choice, kinds)
    groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for _, record in source.records:
        groups[tuple(record)].append(record)
    layouts = _layouts(source, groups, choice, for_prompts="prompt" in kinds)
    sharing: dict[Layout | str, list[Record]] = defaultdict(list)
    for keys, records in groups.items():
        sharing[layouts[keys]] += records
    makers = {
        layout: RowMaker(layout, records, kinds, choice, source.notes)
        for layout, records in sharing.items()
        if isinstance(layout, Layout)
    }
    made: list[tuple[Row, Layout]] = []
    for (place, record), original in zip(source.records, originals, strict=True):
        layout = layouts[tuple(record)]
        if isinstance(layout, str):
            source.unusable.append(Unusable(place, layout, original))
            continue
        try:
            if kinds != TEXTS:  # pretraining tokenizes a long row in blocks
                _check_length(record, layout)
            row = makers[layout](place, record)
            made.append((row if original is record else replace(row, record=original), layout))
        except UserError as error:
            source.unusable.append(Unusable(place, str(error), original))

    if "answer" in kinds and all(row.label is not False for row, _ in made):  # with no bad label, labels do not matter
        made = [(replace(row, label=None) if row.label else row, layout) for row, layout in made]
    present = {row.kind for row, _ in made}
    taken = set(kinds) or present - {"prompt"} or present  # a prompt among answered rows is missing its answer
    source.unusable += [
        Unusable(r.place, wrong_kind_reason(r, layout), r.record) for r, layout in made if r.kind not in taken
    ]
    made = [(row, layout) for row, layout in made if row.kind in taken]
    if any(row.ranked and row.messages for row, _ in made):  # then every pair needs a prompt
        lost = [row for row, _ in made if row.ranked and not row.messages]
        source.unusable += [Unusable(row.place, "it has no prompt, as other rows do", row.record) for row in lost]
        made = [(row, layout) for row, layout in made if row.messages or not row.ranked]
    return [row for row, _ in made], Counter(layout for _, layout in made)


def _convert(source: Source, choice: ColumnMap, kinds: tuple[Kind, ...]) -> list[Record]:
    """Convert other tools' formats, and give each dotted name of `--columns` a column.

    Returns what each record was in the file, which is what reward functions and `tutelage answer` are given.
    """
    wanted = named_columns(choice)
    dotted = [name for name in sorted(wanted) if "." in name]
    ranking = "ranking" in kinds

    def with_dotted(record: Record) -> Record:
        nested = {name: value for name in dotted if (value := lookup(record, name)) is not None}
        return record | nested if nested else record

    def named_in(record: Record) -> set[str]:
        return set(map(normalize_name, record)) & set(map(normalize_name, wanted)) if wanted else set()

    given, source.records, originals = source.records, [], []
    for place, record in given:
        notes: Counter[str] = Counter()
        plain = with_dotted(record)
        try:
            converted = [] if kinds == TEXTS else list(map(with_dotted, convert(record, ranking, notes) or []))
        except UserError as error:
            if not named_in(plain):
                source.unusable.append(Unusable(place, str(error), record))
                continue
            converted = []
        if converted and named_in(plain) <= named_in(converted[0]):  # or --columns names what conversion replaces
            source.notes.update(notes)
        else:
            converted = [plain]
        source.records += [(place, each) for each in converted]
        originals += converted if len(converted) > 1 else [record]
    return originals


def _check_length(record: Record, layout: Layout) -> None:
    values = flattened([record.get(column) for column in layout.columns])
    length = sum(len(item) if isinstance(item, str) else not isinstance(item, dict | list) for item in values)
    if length > MAX_ROW:
        raise UserError(
            f"it has {length:,} characters, and a row may have {MAX_ROW:,}. Split it, or save plain text as .txt"
        )


def _layouts(
    source: Source, groups: dict[tuple[str, ...], list[Record]], choice: ColumnMap, for_prompts: bool
) -> dict[tuple[str, ...], Layout | str]:
    """A layout, or the reason for none, for each set of keys: the rows of a JSON file need not be alike."""
    every_column = source.columns()
    layouts: dict[tuple[str, ...], Layout | str] = {}
    for keys, records in groups.items():
        try:
            layouts[keys] = find_layout(every_column if choice else list(keys), records, choice, for_prompts)
        except UserError as error:
            layouts[keys] = str(error)
    reasons = {keys: reason for keys, reason in layouts.items() if isinstance(reason, str)}
    if reasons and len(reasons) == len(layouts):
        raise UserError(f"{source.name}: {reasons[max(reasons, key=lambda keys: len(groups[keys]))]}")

    # Among labelled texts, one that has lost its label is not plain text.
    prompts = {layout.prompt for layout in layouts.values() if isinstance(layout, Layout)}
    for keys, layout in layouts.items():
        if isinstance(layout, Layout) and layout.text and layout.text in prompts:
            layouts[keys] = f"{layout.text[0]} has no response beside it, as it has in other rows"
    return layouts


def position(place: str) -> int:
    """The line, or the number, of a row in its file."""
    return int(re.split(r"[: ]", place)[-1])


def _nothing_usable(source: Source) -> UserError:
    if not source.unusable:
        return UserError(f"{source.name} has no rows of data. A table needs a header with rows below it.")
    first = source.unusable[0]
    return UserError(f"{source.name} has no usable row ({len(source.unusable):,} read).\n{first.place}: {first.reason}")
