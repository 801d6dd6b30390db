import csv
import json
from collections import defaultdict

import openpyxl
import pytest
from serving import running
from tiny import chat, write_rows

import tutelage
from tutelage.cli import main
from tutelage.engine.clients import Answer, LocalClient
from tutelage.engine.sampling import Sampler

ROWS = [
    ["=Id", "Question", "model_answer"],
    ["007", "=1+1", "-5"],
    ["8", "", "@x"],
    ["9", '猫; "a"\nb', "+cmd|' /C calc'!A0"],
]


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(ROWS)
    return tmp_path / "in.csv"


def test_each_row_gets_the_models_answer_beside_its_own_columns(tiny, table, tmp_path):
    main(["answer", str(tiny()), str(table), "--out", str(tmp_path / "out.jsonl"), "--max-tokens", "9"])
    records, llm = (
        list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())),
        tutelage.load(tiny()),
    )
    assert [[record[column] for column in ROWS[0]] for record in records] == ROWS[1:]
    expected = [question and llm.chat(question, temperature=0, max_tokens=9) for _, question, _ in ROWS[1:]]
    assert [record["model_answer_2"] for record in records] == expected
    assert [record["model_note_2"] for record in records[:2]] == ["cut off at --max-tokens", "Question is empty"]
    for out, words in (
        (tmp_path / "out.jsonl", "--overwrite"),
        (table, "one of the data files"),
        (tmp_path / "out.pdf", ".xlsx"),
    ):
        with pytest.raises(tutelage.UserError, match=words):
            tutelage.answer(tiny(), table, out=out)


def test_a_spreadsheet_runs_no_cell(tiny, table, tmp_path, monkeypatch):
    monkeypatch.setattr(
        LocalClient, "answer", lambda _, rows, *settings: [Answer(' =HYPERLINK("x")\x01', "stop")] * len(rows)
    )
    with tutelage.answer(tiny(), table, out=tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.reader(file))
    assert cells[0][0] == "'=Id"
    assert cells[1][:4] == ["007", "'=1+1", "-5", '\' =HYPERLINK("x")\x01']
    assert [row[2][:2] for row in cells[2:]] == ["'@", "'+"]
    sheet = openpyxl.load_workbook(tutelage.answer(tiny(), table, out=tmp_path / "out.xlsx")).active
    assert {cell.data_type for row in sheet for cell in row if cell.value} == {"s"}
    assert [[cell.value or "" for cell in row[:3]] for row in sheet] == ROWS


def test_a_stopped_job_goes_on_to_the_same_file(tiny, tmp_path, monkeypatch):
    data, answer, asked = (
        write_rows(tmp_path / "in.jsonl", [{"prompt": f"Row {n}"} for n in range(20)]),
        LocalClient.answer,
        [],
    )
    settings = {"temperature": 1, "max_tokens": 9}
    whole = tutelage.answer(tiny(), data, out=tmp_path / "whole.jsonl", **settings).read_bytes()

    def stopping(client, rows, *rest):
        asked.append(len(rows))
        for number, result in enumerate(answer(client, rows, *rest)):
            if number == 12:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(LocalClient, "answer", stopping)
    for changed in {"seed": 1}, {}:  # the answers of other settings are not used
        with pytest.raises(KeyboardInterrupt):
            tutelage.answer(tiny(), data, out=tmp_path / "out.jsonl", **settings | changed)
    with (tmp_path / ".out.jsonl.answers").open("a") as journal:
        journal.write('["half a li')
    assert tutelage.answer(tiny(), data, out=tmp_path / "out.jsonl", **settings).read_bytes() == whole
    assert (asked, list(tmp_path.glob(".*"))) == ([20, 20, 8], [])


def test_a_workbooks_columns_come_out_as_they_went_in(tiny, tmp_path):
    book = openpyxl.Workbook()
    for row in ("Question", "Price"), ("Why?", 1200.5), (None, 3):
        book.active.append(row)
    book.active["B2"].number_format = book.active["B3"].number_format = "$#,##0.00"
    book.save(tmp_path / "in.xlsx")
    out = tutelage.answer(tiny(), tmp_path / "in.xlsx", out=tmp_path / "out.xlsx", max_tokens=1)
    prices = [(cell.value, cell.number_format) for cell in openpyxl.load_workbook(out).active["B"][1:]]
    assert prices == [(1200.5, "$#,##0.00"), (3, "$#,##0.00")]


def test_tool_calls_are_data_and_are_the_servers(tiny, tmp_path, monkeypatch):
    """The random model is made to start a call, and only the grammar can make it finish one."""
    model, size = tiny(max_position_embeddings=1024), {"enum": ["small", "large"]}
    schema = {"type": "object", "properties": {"size": size}, "required": ["size"], "additionalProperties": False}
    row = {
        "messages": chat("A bike"),
        "tools": [{"type": "function", "function": {"name": "rent", "parameters": schema}}],
    }
    data = write_rows(tmp_path / "in.jsonl", [row])
    with running(model) as server:
        encoder, sample = server.llm.encoder, Sampler.__call__
        scripts = defaultdict(lambda: encoder.tokenizer.ids(encoder.call_format.start("rent")))

        def steered(sampler, logits):
            logits[scripts[sampler].pop(0) if scripts[sampler] else min(encoder.stop_ids)] += 1000
            return sample(sampler, logits)

        monkeypatch.setattr(Sampler, "__call__", steered)
        [served] = server.client.chat.completions.create(model="", temperature=0, **row).choices[0].message.tool_calls
    function = {"name": "rent", "arguments": json.loads(served.function.arguments)}
    record = json.loads(tutelage.answer(model, data, out=tmp_path / "out.jsonl").read_text())
    assert (record["model_answer"], record["tool_calls"]) == ("", [{"type": "function", "function": function}])
    with tutelage.answer(model, data, out=tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert json.loads(next(csv.DictReader(file))["tool_calls"]) == record["tool_calls"]
