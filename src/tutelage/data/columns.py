"""Which columns hold the prompt, the response and the rest: by their usual names, or by `--columns`."""

import re
import shlex
from dataclasses import dataclass, fields, replace
from functools import cached_property

from tutelage.data import names
from tutelage.data.names import format_names, matching_columns, normalize_name
from tutelage.data.records import Record, is_blank
from tutelage.data.transcripts import read_transcript
from tutelage.errors import UserError

ColumnMap = dict[str, str]  # `--columns`, parsed: part of a row -> one column, or several joined by +
Parts = dict[str, tuple[str, ...]]  # part of a row -> its columns

_ANY = "COLUMN"  # stands in a suggestion for a column that only the user can name
_PROSE = 16  # bytes in an average cell; names and tags are shorter


@dataclass(frozen=True)
class Layout:
    """The columns that make each part of a row."""

    messages: tuple[str, ...] = ()
    prompt: tuple[str, ...] = ()
    response: tuple[str, ...] = ()
    record: tuple[str, ...] = ()  # in place of a response: the fields of a JSON object
    reasoning: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()
    ranked: tuple[str, ...] = ()
    label: tuple[str, ...] = ()

    @cached_property
    def columns(self) -> set[str]:
        return {column for part in _PARTS for column in getattr(self, part)}

    def __str__(self) -> str:
        return ", ".join(f"{part} = {' + '.join(columns)}" for part in _PARTS if (columns := getattr(self, part)))


_PARTS = [field.name for field in fields(Layout)]


def parse_column_map(option: str | None) -> ColumnMap:
    """Parse "prompt=Subject+Body,response=Reply". A comma that no key follows is part of a column's name."""
    choice: ColumnMap = {}
    for item in re.split(r"[,，](?=\s*\w+\s*=)", option.strip(", ")) if option else []:
        part, _, columns = (piece.strip() for piece in item.partition("="))
        if part.lower() not in _PARTS or part.lower() in choice or not columns:
            raise UserError(
                f"--columns cannot use {item!r}. Write it like prompt=Subject+Body,response=Reply, "
                f"with each key once. The keys are {', '.join(_PARTS)}."
            )
        choice[part.lower()] = columns
    if "record" in choice and (others := choice.keys() & {"response", "chosen", "rejected", "ranked"}):
        raise UserError(f"--columns record= makes the answer, so it cannot go with {min(others)}=. Leave one out.")
    if ("text" in choice and len(choice) > 1) or ("messages" in choice and choice.keys() & {"prompt", "response"}):
        raise UserError("--columns takes prompt and response, or messages, or text alone, but not a mixture.")
    return choice


def header_names(choice: ColumnMap) -> frozenset[str]:
    """The names by which a table's header is told from a title above it."""
    return names.KNOWN | set(map(normalize_name, named_columns(choice)))


def named_columns(choice: ColumnMap) -> set[str]:
    """Every name that `--columns` may mean, since a column's own name may hold a plus."""
    return {name.strip() for columns in choice.values() for name in [columns, *columns.split("+")]}


def find_layout(columns: list[str], records: list[Record], choice: ColumnMap, for_prompts: bool) -> Layout:
    """Give the columns their meanings, or raise a `UserError` that says why that would be a guess.

    With `for_prompts`, only the prompt has to be clear.
    """
    parts = {part: _resolve(wanted, columns) for part, wanted in choice.items()}
    if record := parts.pop("record", ()):
        layout = _completed(parts | {"response": record}, columns, records, choice, for_prompts)
        return replace(layout, response=(), record=tuple(dict.fromkeys(record)))
    return _completed(parts, columns, records, choice, for_prompts)


def _completed(parts: Parts, columns: list[str], records: list[Record], choice: ColumnMap, for_prompts: bool) -> Layout:
    """The `parts` that `--columns` names, and the others by their usual names."""
    named = set(parts)
    if parts.keys() & {"text", "messages"} or parts.keys() >= {"prompt", "response"}:
        _check_paired(parts, columns)
        return Layout(**parts)
    free = [column for column in columns if column not in Layout(**parts).columns]
    options = _options(free)
    free = [column for column in free if column not in options]  # so that option A is not taken for "A", the answer

    def find(part: str, *tiers: frozenset[str], needed: bool = True) -> bool:
        candidates = next((found for tier in tiers if (found := matching_columns(free, tier))), [])
        if part not in parts and len(candidates) > 1 and needed:
            raise _ambiguous(f"more than one column could be the {part} ({format_names(candidates)})", columns, choice)
        if part not in parts and len(candidates) == 1:
            parts[part] = (candidates[0],)
            free.remove(candidates[0])
        return part in parts

    if "response" not in parts:
        # A `ranking` column with no lists holds ranks, such as 1 and 2, and not answers.
        ranks = [
            c for c in matching_columns(free, names.RANKED) if not any(isinstance(r.get(c), list) for r in records)
        ]
        free = [column for column in free if column not in ranks]
        if not find("ranked", names.RANKED) and find("rejected", names.REJECTED):
            is_flag = _is_thumbs_column(records, parts["rejected"][0])  # such as rejected = yes/no, which is no answer
            find("chosen", names.CHOSEN, frozenset() if is_flag else names.RESPONSE)
    _check_paired(parts, columns)
    compared = bool(parts.keys() & {"ranked", "rejected"})

    if parts.keys() & {"prompt", "response"} or not find("messages", names.MESSAGES):
        answered = compared or find("response", names.RESPONSE, names.LABEL, needed=not for_prompts)
        if not (answered or for_prompts or "prompt" in parts or matching_columns(free, names.PROMPT)):
            return _plain_text(columns, parts, choice)
        if find("prompt", names.PROMPT, names.LOOSE_PROMPT):
            parts["prompt"] += () if "prompt" in choice else tuple(matching_columns(free, names.CONTEXT))
        elif not compared:
            raise _ambiguous("no column has a usual name for the prompt", columns, choice)
        elif not choice:
            _check_no_prompt(free, records, parts)
        if options and "response" in parts and not (for_prompts or choice):
            prompt = "+".join([*parts["prompt"], *options])
            raise UserError(
                f"the questions have options ({format_names(options)}), which the model would not see. "
                "To show them, pass " + _option(f"prompt={prompt},response={parts['response'][0]}")
            )
        find("history", names.HISTORY)
        if "response" in parts and not for_prompts:
            find("reasoning", names.REASONING, needed=False)
    elif masks := [c for c in free if re.search("loss|mask", c.lower()) and isinstance(records[0].get(c), list)]:
        raise UserError(
            f"{masks[0]} may say which turns are trained, but is not understood. Use weight: 0 on a turn, "
            f"or train every answer with {_option(f'messages={parts["messages"][0]}')}"
        )
    find("system", names.SYSTEM)
    find("tools", names.TOOLS)
    for part in ("prompt", "response"):
        if part in parts and part not in named and (rivals := _rivals(part, parts, free, records)):
            cause = f"the {part} could be {parts.pop(part)[0]}, or another column ({format_names(rivals)})"
            if part == "prompt" or not for_prompts:
                raise _ambiguous(cause, columns, choice)
    if not compared and not matching_columns(parts.get("response", ()), names.LABEL):
        free = [column for column in matching_columns(free, names.THUMB_COLUMNS) if _is_thumbs_column(records, column)]
        find("label", names.THUMB_COLUMNS)
    return Layout(**parts)


def _options(columns: list[str]) -> list[str]:
    """The columns that hold a multiple-choice question's options."""
    each = [column for column in columns if names.OPTION.fullmatch(normalize_name(column))]
    has_second = each[1:] and any(normalize_name(column)[-1] in "b2" for column in each)
    return each if has_second else matching_columns(columns, names.OPTION_LIST)


def _rivals(part: str, parts: Parts, free: list[str], records: list[Record]) -> list[str]:
    """Unknown columns that may be the `part`, if it was found by a name such as `category` or `user`."""

    def length(column: str) -> float:
        texts = [text for record in records if isinstance(text := record.get(column), str) and text]
        return sum(len(text.encode()) for text in texts if re.search(r"[^\W\d]{2}", text)) / max(len(texts), 1)

    found = parts[part][0]
    if part == "response" and normalize_name(found) in names.LABEL:
        # A question expects an answer of any length. Beside a text, only prose is likelier than the label.
        shortest = 0 if matching_columns(parts.get("prompt", ()), names.PROMPT) else max(_PROSE, length(found))
    elif part == "prompt" and normalize_name(found) in ("user", "用户", "context") and length(found) < _PROSE:
        shortest = _PROSE
    else:
        return []
    understood = names.KNOWN - names.LOOSE_PROMPT | names.REASONING | names.THUMB_COLUMNS

    def is_rival(column: str) -> bool:
        name = normalize_name(column)
        last_word = name.rpartition("_")[2]
        if name in understood or last_word in names.NOTE_WORDS or name == f"{normalize_name(found)}_text":
            return False
        return length(column) > (0 if part == "response" and last_word in names.ANSWER_WORDS else shortest)

    return list(filter(is_rival, free))


def _check_paired(parts: Parts, columns: list[str]) -> None:
    if len(found := parts.keys() & {"chosen", "rejected"}) == 1:
        raise UserError(
            f"there is a {found.pop()} answer, but none to compare it with. The columns are: {format_names(columns)}. "
            "Name both with --columns chosen=...,rejected=..."
        )


def _check_no_prompt(free: list[str], records: list[Record], parts: Parts) -> None:
    """Compared answers with no prompt are plain texts. Refuse them if an unknown column might be their prompt."""
    first = records[0]
    answer = first.get(parts["chosen"][0]) if "chosen" in parts else ""
    unknown = [
        c for c in free if normalize_name(c) not in names.METADATA | names.SYSTEM and isinstance(first.get(c), str)
    ]
    if unknown and isinstance(answer, str) and not read_transcript(answer):
        named = ",".join(f"{part}={columns[0]}" for part, columns in sorted(parts.items()))
        raise UserError(
            f"the answers could be plain texts, or replies to a prompt in another column ({format_names(unknown)}). "
            f"Say which: {_option(named)} or {_option(f'prompt={_only(unknown)}')}"
        )


def _plain_text(columns: list[str], parts: Parts, choice: ColumnMap) -> Layout:
    text = matching_columns(columns, names.TEXT)
    if parts or len(text) != 1:
        raise _ambiguous("no column has a usual name for the response", columns, choice)
    others = [column for column in columns if normalize_name(column) not in names.TEXT | names.METADATA]
    if others:
        raise UserError(
            f"{text[0]} could be plain text, or a prompt whose answer is in another column ({format_names(others)}). "
            f"Say which: {_option(f'text={text[0]}')} or {_option(f'prompt={text[0]},response={_only(others)}')}"
        )
    return Layout(text=(text[0],))


def _resolve(wanted: str, columns: list[str]) -> tuple[str, ...]:
    def matches(name: str) -> list[str]:
        return [name] if name in columns else matching_columns(columns, {normalize_name(name)})

    chosen = []
    for name in [wanted] if wanted in columns else map(str.strip, wanted.split("+")):
        if len(found := matches(name)) != 1:
            count = "several columns match" if found else "no column is called"
            raise UserError(f"{count} {name!r}, which --columns names. The columns are: {format_names(columns)}")
        chosen.append(found[0])
    return tuple(chosen)


def _is_thumbs_column(records: list[Record], column: str) -> bool:
    """Whether most values say good or bad. Any other number means that the column is a scale, such as 1 to 5."""
    values = [record[column] for record in records if not is_blank(record.get(column))]
    strays = [value for value in values if names.thumb(value) is None]
    return 2 * len(strays) < len(values) and not any(re.fullmatch(r"-?[\d.]+", str(value)) for value in strays)


def _ambiguous(cause: str, columns: list[str], chosen: ColumnMap) -> UserError:
    """The message suggests a column only where the user named it, or its name leaves no doubt."""
    if not columns:
        return UserError("the object is empty")
    spare = [column for column in columns if column not in _options(columns)]
    prompt, response = (_only(matching_columns(spare, usual)) for usual in (names.PROMPT, names.RESPONSE))
    if prompt != _ANY:
        prompt = "+".join([prompt, *matching_columns(spare, names.CONTEXT), *_options(columns)])
    answer = {} if "record" in chosen else {"response": response}
    parts = {"prompt": prompt} | answer | chosen if columns[1:] else {"text": _ANY}
    example = ",".join(f"{part}={column}" for part, column in parts.items())
    return UserError(f"{cause}. The columns are: {format_names(columns)}. Name them with {_option(example)}")


def _only(candidates: list[str]) -> str:
    return candidates[0] if len(candidates) == 1 else _ANY


def _option(value: str) -> str:
    return f"--columns {shlex.quote(value)}"
