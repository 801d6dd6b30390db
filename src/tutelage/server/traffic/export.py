"""Makes a training file of stored completions."""

import json
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Literal

from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.server.body import Body, Metadata
from tutelage.server.completion_store import CompletionStore, Selection, Stored
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.traffic.masking import masked
from tutelage.text.messages import parse_messages, parse_tools

PAGE = 100  # completions in memory at once


class ExportRequest(Body):
    source: Literal["upstream", "local"] = "upstream"
    model: str = ""
    metadata: Metadata = {}
    mask: bool = True


def export(request: ExportRequest, store: CompletionStore, files: Files) -> Json:
    """The new file, with counts of its rows and of the completions that gave none."""
    selection = Selection(request.model, request.metadata, recorded=request.source == "upstream")
    rows = left_out = 0
    with TemporaryFile() as lines:
        while calls := store.find(selection, PAGE):
            usable = [row for call in calls if (row := _row(call, request.mask))]
            lines.writelines(f"{json.dumps(row)}\n".encode() for row in usable)
            rows, left_out = rows + len(usable), left_out + len(calls) - len(usable)
            selection = replace(selection, after=calls[-1].number)
        if not rows:
            raise ApiError(400, f"Of {left_out:,} such {request.source} completions, none can be trained on.")
        lines.seek(0)
        file = files.add(lines, "traffic.jsonl", "fine-tune", from_traffic=True)
    return file | {"rows": rows, "left_out": left_out}


def _row(call: Stored, mask: bool) -> Json | None:
    """Only the last answer is trained: earlier ones have rows of their own, or are the app's examples."""
    if call.completion["choices"][0]["finish_reason"] not in ("stop", "tool_calls"):
        return None
    try:
        [answer] = parse_messages([call.answer], strict=True)
        history, tools = parse_messages(call.request["messages"]), parse_tools(call.request.get("tools"))
    except UserError:  # such as an image
        return None
    if not (answer["content"].strip() or "tool_calls" in answer):
        return None
    messages = [*(turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in history), answer]
    row = Row("", messages, tools, None, {}).as_json()
    return masked(row) if mask else row
