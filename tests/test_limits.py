"""Each stated limit lets through what is within it, and refuses the rest under a cap on memory and time."""

import json
import signal
import sys
from contextlib import contextmanager
from importlib.resources import files

import openpyxl
import psutil
import pytest
from serving import running
from tiny import chat, make_tokenizer, write_rows

from tutelage.data.corpus import BLOCK, Corpus
from tutelage.data.examples import encode_rows
from tutelage.data.reader import MAX_ROW, read
from tutelage.errors import UserError
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source
from tutelage.options import ReadOptions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
GOOD = {"prompt": "Q", "completion": "A"}


@contextmanager
def capped(megabytes=300, seconds=20):
    """Beyond what the process has now. The seconds are its CPU time, so a busy machine changes nothing."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("It is still working."))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + megabytes * 2**20, before[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)


def nested(depth):
    return '{"items": ' * depth + "{}" + "}" * depth


def test_a_row_that_is_too_long_costs_only_itself(tmp_path):
    rows = [
        {"prompt": "\n" * (MAX_ROW - 2) + "Q", "completion": "A", "unused": "x" * MAX_ROW},
        {"prompt": "Q", "completion": "1" * MAX_ROW},
        {"messages": chat("Q", "1" * 10 * MAX_ROW)},
    ]
    path = write_rows(tmp_path / "a.jsonl", rows)
    with capped():
        data = read([path])
    assert [row.place for row in data.rows] == ["a.jsonl:1"]
    assert [row.reason.count("a row may have 2,000,000") for row in data.unusable] == [1, 1]


def test_pretraining_takes_a_row_of_any_length_in_blocks(tmp_path):
    text = "A line.\r\n" * (MAX_ROW // 8)
    pieces = list(Corpus([write_rows(tmp_path / "a.jsonl", [{"text": text}])], ReadOptions()))
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) <= 2 * BLOCK
    assert [piece.last for piece in pieces].index(True) == len(pieces) - 1


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_thousands_of_turns_are_cut_without_a_prompt_for_each(template, tmp_path):
    make_tokenizer((files("trl") / f"chat_templates/{template}.jinja").read_text("utf-8")).save_pretrained(tmp_path)
    encoder = load_encoder(Source("tiny", tmp_path))
    rows = read([write_rows(tmp_path / "a.jsonl", [{"messages": chat(*"QA" * n)} for n in (30, 3000)])]).rows
    with capped():
        encoded = encode_rows(rows, encoder, 200)
    assert encoded.cut == ["a.jsonl:1", "a.jsonl:2"]
    expected = [example.cut(200) for example in encoder.examples(rows[0].messages)]
    assert encoded.by_row() == [tuple(example for example in expected if example.targets)] * 2


@pytest.mark.parametrize("depth", [65, 900, 100_000])
def test_deep_json_in_a_file_is_refused(depth, tmp_path):
    def lines(value):
        tools = f'"tools": [{{"name": "f", "parameters": {value}}}]'
        yield f'{{"prompt": "Q", "completion": {value}}}'
        yield f'{{"prompt": "Q", "completion": "A", {tools}}}'

    (path := tmp_path / "a.jsonl").write_text("\n".join([*lines(nested(60)), *lines(nested(depth))]))
    with capped():
        data = read([path])
    assert (len(data.rows), [row.reason.count("nested") for row in data.unusable]) == (2, [1, 1])


def test_a_stray_cell_far_from_a_table_is_named(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(list(GOOD))
    book.active["XFD1048576"] = "x"
    book.save(tmp_path / "a.xlsx")
    with capped(), pytest.raises(UserError, match=r"a\.xlsx:1048576"):
        read([tmp_path / "a.xlsx"])


@pytest.fixture(scope="module")
def post(tiny, tmp_path_factory):
    with running(tiny(), workspace=tmp_path_factory.mktemp("limits") / "workspace") as server:

        def send(route, content):
            response = server.http.post(f"/v1/{route}", content=content)
            return response.status_code, response.json()

        assert send("chat/completions", request(SCHEMA % nested(1)))[0] == 200  # all that is loaded once is loaded
        yield send


def request(more="", content="Hi"):
    return json.dumps({"messages": chat(content), "max_tokens": 1})[:-1] + (more and f", {more}") + "}"


SCHEMA = '"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": %s}}'
TOOL = '"tools": [{"type": "function", "function": {"name": "f", "parameters": %s}}]'
CHAT = "chat/completions"
REFUSED = {
    "a gigabyte": (CHAT, lambda: iter([b" " * 2**20] * 1024), 413, "over 4 MB"),
    "a long prompt": (CHAT, lambda: request('"n": 128', "12 " * 1_390_000), 400, "context is 256 tokens"),
    "a long plain prompt": ("completions", lambda: json.dumps({"prompt": "12 " * 1_390_000}), 400, "context is 256"),
    "a long turn that cannot be truncated": (
        "responses",
        lambda: json.dumps({"input": "12 " * 1_390_000, "truncation": "auto"}),
        400,
        "context is 256",
    ),
    "a deep body": (CHAT, lambda: "[" * 1_000_000, 400, "not valid JSON"),
    "a deep schema": (CHAT, lambda: request(SCHEMA % nested(65)), 400, "more than 64 levels"),
    "a deep tool": (CHAT, lambda: request(TOOL % nested(500)), 400, "more than 64 levels"),
    "a deep tool, as text": (CHAT, lambda: request(TOOL % json.dumps(nested(500))), 400, "more than 64 levels"),
    "n": (CHAT, lambda: request('"n": 129'), 400, "128"),
    "a vast n": ("completions", lambda: '{"prompt": "Hi", "n": 1000000000000}', 400, "128"),
    "n for each prompt": ("completions", lambda: json.dumps({"prompt": ["Hi"] * 100_000, "n": 128}), 400, "256"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_request_over_a_limit_is_refused_and_the_server_goes_on(post, case):
    route, content, status, message = REFUSED[case]
    with capped():
        found, body = post(route, content())
    assert found == status and message in body["error"]["message"]
    assert post(CHAT, request())[0] == 200


def test_a_request_at_the_limits_is_answered(post):
    status, body = post(CHAT, request(f'"n": 128, {SCHEMA % nested(60)}'))
    assert (status, len(body["choices"])) == (200, 128)
