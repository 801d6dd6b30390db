"""Other tools' record formats, each converted by one function into records with the usual column names.

A converter returns None for a record that is not in its format, and raises a `UserError` for a broken one.
"""

from collections import Counter
from collections.abc import Callable
from math import inf
from typing import Any

from tutelage.data.api_logs import REQUESTS, logged_call
from tutelage.data.names import CHOSEN, matching_columns, thumb
from tutelage.data.records import Record, Source, decoded, is_blank
from tutelage.errors import UserError
from tutelage.text.messages import without

Converter = Callable[[Record], list[Record] | None]

# The columns by which a format is known in a table, where every cell is text.
_TEXT_KEYS = {"input_text", "chosen_messages", "image", "images", "audio", "audios", "video", "videos"}
_TEXT_KEYS |= {"answers", "Answers"}
_USUAL_SHAPES = {"messages", "conversations", "system", "tools", "id"}


def convert(record: Record, ranking: bool, notes: Counter[str]) -> list[Record] | None:
    """One converter's result goes on to the next, since a log may hold a Gemini request, for example.

    `ranking` says that the stage compares answers.
    """
    if record.keys() <= _USUAL_SHAPES or not any(_may_be_foreign(*column) for column in record.items()):
        return None  # most records, which this spares every converter
    converters = _CONVERTERS | {"OpenAssistant trees": _rankings if ranking else _best_path}
    records, changed = [record], False
    for name, converter in converters.items():
        if any(results := list(map(converter, records))):
            notes[f"records read as {name}"] += 1
            records = [new for old, result in zip(records, results, strict=True) for new in result or [old]]
            changed = True
    return records if changed else None


def _may_be_foreign(column: str, value: object) -> bool:
    if column in REQUESTS and isinstance(value, str):  # such as Alpaca's `input`
        return value.startswith("{")
    return column in _TEXT_KEYS or isinstance(value, dict | list)


def is_foreign(record: Record) -> bool:
    try:
        return convert(record, False, Counter()) is not None
    except UserError:
        return True


def gather_trees(source: Source) -> None:
    """OpenAssistant on the Hub has a row for each message. Nest them into trees by `parent_id`."""
    if not all(record.keys() >= {"message_id", "parent_id", "role", "text"} for _, record in source.records):
        return
    nodes: dict[str, Record] = {str(record["message_id"]): record | {"replies": []} for _, record in source.records}
    messages, source.records = source.records, []
    for place, record in messages:
        node = nodes[str(record["message_id"])]
        if is_blank(record["parent_id"]):
            source.records.append((place, {"prompt": node}))
        elif parent := nodes.get(str(record["parent_id"])):
            parent["replies"].append(node)
        else:
            source.notes["messages left out, since their parent is not in the file"] += 1


def _objects(items: list[Any], what: str) -> list[Record]:
    if not items or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{what} must be a list of one or more objects")
    return items


def _vendor_keys(record: Record) -> list[Record] | None:
    """Gemini, Vertex, Bedrock, LLaMA-Factory and XTuner have names of their own for the usual columns."""
    match record:
        case {"contents": [{"parts": _}, *_] as turns, **rest} | {"message_data": list(turns), **rest}:
            system = next((name for name in ("systemInstruction", "system_instruction") if name in rest), None)
            return [without(rest, system) | ({"system": rest[system]} if system else {}) | {"messages": turns}]
        case {"context": str(system), "messages": [{"author": _}, *_]}:
            return [without(record, "context") | {"system": system}]
        case {"toolConfig": {"tools": tools}, **rest}:
            return [rest | {"tools": tools}]
        case {"input_text": prompt, "output_text": response, **rest}:
            return [rest | {"prompt": prompt, "response": response}]
        case {"chosen_messages": chosen, "rejected_messages": rejected, **rest}:
            return [rest | {"chosen": chosen, "rejected": rejected}]
        case {"thread": [{"role": _}, *_] as turns, **rest}:
            return [rest | {"messages": [_turn(node) for node in _objects(turns, "thread")]}]
    return None


def _rejected_response(record: Record) -> list[Record] | None:
    """ms-swift ends `messages` on the chosen answer."""
    match record:
        case {"messages": [*prompt, {"role": "assistant"} as chosen], **rest} if not matching_columns(rest, CHOSEN):
            if not is_blank(rejected := rest.get("rejected_messages")):
                return [without(rest, "rejected_messages") | {"chosen": [*prompt, chosen], "rejected": rejected}]
            if not is_blank(rest.get("rejected_response")):
                return [rest | {"messages": prompt, "chosen": [chosen]}]
            if "rejected_response" in rest:  # a table's empty cell
                return [without(record, "rejected_response")]
    return None


def _instances(record: Record) -> list[Record] | None:
    """Self-Instruct and Natural Instructions give one instruction several inputs and outputs."""
    match record:
        case {"instruction": task, "instances": list(items), **rest}:
            return [rest | {"instruction": task} | item for item in _objects(items, "instances")]
        case {"Definition": [task], "Instances": list(items), **rest}:  # every output is right, so the first will do
            items = _objects(items, "Instances")
            return [rest | {"instruction": task} | item | {"output": _first(item.get("output"))} for item in items]
    return None


def _squad_articles(record: Record) -> list[Record] | None:
    match record:
        case {"paragraphs": [{"qas": _}, *_] as paragraphs, **rest}:
            passages = [rest | paragraph for paragraph in _objects(paragraphs, "paragraphs")]
        case {"qas": list(), "context": _} | {"qas": list(), "context_text": _}:
            passages = [record]
        case _:
            return None
    questions = [
        without(passage, "qas") | question
        for passage in passages
        if isinstance(passage.get("qas"), list) and passage["qas"]
        for question in _objects(passage["qas"], "qas")
    ]
    cmrc = {"context_text": "context", "query_text": "question"}
    return [{cmrc.get(name, name): value for name, value in each.items()} for each in _objects(questions, "qas")]


def _squad_answers(record: Record) -> list[Record] | None:
    """SQuAD lists an answer from each annotator. The first is trained, and a question with none is unusable."""
    for column in matching_columns(record, ("answer", "answers")):
        match decoded(record[column]):
            case {"text": texts, "answer_start": _} | [{"text": texts, "answer_start": _}, *_]:
                return [record | {column: _first(texts)}]
    match record:
        case {"question": _, "answers": {"text": list(texts)}}:
            return [record | {"answers": _first(texts)}]
        case {"question": _, "context": _, "answers": [] | [str() | int() | float(), *_] as texts}:
            return [record | {"answers": _first(texts)}]
    return None


def _first(texts: object) -> object:
    return next(iter(texts), None) if isinstance(texts, list) else texts


def _root(record: Record) -> tuple[Record, Record] | None:
    """A tree's first message, and the record's other columns."""
    match record:
        case {"prompt": {"role": _, "text": _, "replies": _} as root, **rest}:
            return root, rest
        case {"role": _, "text": _, "replies": list()}:
            return record, {}
    return None


def _best_path(record: Record) -> list[Record] | None:
    if not (tree := _root(record)):
        return None
    path = [tree[0]]
    while replies := _replies(path[-1]):
        path.append(replies[0])
    return [tree[1] | {"messages": list(map(_turn, path))}]


def _rankings(record: Record) -> list[Record] | None:
    """A ranking for each message that has two or more ranked answers."""
    if not (tree := _root(record)):
        return None
    rankings, paths = [], [[tree[0]]]
    for path in paths:
        replies = _replies(path[-1])
        ranked = [reply.get("text") for reply in replies if reply.get("role") == "assistant" and _rank(reply) < inf]
        if len(ranked) > 1:
            rankings.append(tree[1] | {"messages": list(map(_turn, path)), "ranked": ranked})
        paths += [[*path, reply] for reply in replies]
    if not rankings:
        raise UserError("no message in this tree has two ranked answers")
    return rankings


def _replies(node: Record) -> list[Record]:
    """Best first, without those that were deleted or failed review."""
    replies = _objects(node["replies"], "replies") if isinstance(node.get("replies"), list) and node["replies"] else []
    kept = [r for r in replies if thumb(r.get("deleted")) is not True and thumb(r.get("review_result")) is not False]
    return sorted(kept, key=_rank)


def _rank(node: Record) -> float:
    """0 is the best. A table may hold it as text."""
    try:
        return float(node["rank"])
    except (KeyError, TypeError, ValueError):
        return inf


def _turn(node: Record) -> Record:
    return {"role": node.get("role"), "content": node.get("text", node.get("content"))}


def _media(record: Record) -> None:
    """ms-swift and LLaVA keep images in a column, and mark their places in the text."""
    for kind in ("image", "audio", "video"):
        if (record.get(kind) or record.get(f"{kind}s")) and f"<{kind}>" in str(record):
            raise UserError(f"content of type {kind!r} is not supported, only text")


_CONVERTERS: dict[str, Converter] = {
    "media": _media,
    "logged API calls": logged_call,
    "another tool's spelling of the usual columns": _vendor_keys,
    "ms-swift's preference pairs": _rejected_response,
    "instructions with several instances": _instances,
    "SQuAD's passages, with a row for each question": _squad_articles,
    "SQuAD's questions, with the first of their answers": _squad_answers,
}
