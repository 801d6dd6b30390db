"""Users' text stays text, wherever it is written."""

import csv
import json
import unicodedata

import openpyxl
import pytest
from tiny import write_rows

from tutelage.cli import main
from tutelage.console import Terminal
from tutelage.data.cells import cell_of
from tutelage.data.output import writer_for

COMMANDS = "\x1b]0;title\x07\x1b[2J\x9b31m\x08\x7f\r[/bold]"
TEXTS = ["=1+1", "{=A1}", "+A1", "@SUM(A1)", "\t=1", "https://site.example", "<r><t>rich</t></r>", '","=1', "a & <b>"]


def commands_in(text):
    return {character for character in text if unicodedata.category(character) == "Cc"} - {"\n"}


@pytest.mark.parametrize("as_json", [False, True])
def test_no_text_commands_the_terminal(tiny, tmp_path, capfd, as_json):
    rows = [{"prompt": COMMANDS, "completion": COMMANDS, COMMANDS: 1}, {"messages": [{"role": COMMANDS}]}]
    path, model = write_rows(tmp_path / "a.jsonl", rows), tiny()
    capfd.readouterr()
    main(["inspect", str(path), *(["--json"] if as_json else ["--model", str(model)])])
    out, err = capfd.readouterr()
    assert not commands_in(out + err)
    assert json.loads(out)["messages"][0]["content"] == COMMANDS if as_json else r"\x1b[2J\x9b31m" in out


def test_no_text_in_an_error_commands_the_terminal(tmp_path, capfd):
    with pytest.raises(SystemExit):
        main(["inspect", str(write_rows(tmp_path / "a.jsonl", [{COMMANDS: 1}])), "--json"])
    assert r"\x1b[2J" in (err := capfd.readouterr().err) and not commands_in(err)


def test_a_note_on_a_progress_bar_is_not_markup(monkeypatch, capfd):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Terminal().progress("Training", 2) as show:
        show(1, "[/bold]")
    assert "[/bold]" in capfd.readouterr().err


def test_a_workbook_holds_texts_as_they_are(tmp_path):
    writer_for(path := tmp_path / "a.xlsx")(path, [{"text": text} for text in TEXTS])
    cells = [cell for (cell,) in openpyxl.load_workbook(path).active][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(text, "s", None) for text in TEXTS]


def test_no_cell_of_a_csv_file_starts_a_formula(tmp_path):
    writer_for(path := tmp_path / "a.csv")(path, [{"text": text} for text in TEXTS])
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)][1:]
    assert [cell.removeprefix("'") for cell in cells] == TEXTS
    assert not any(cell.startswith(tuple("=+-@\t")) for cell in cells)


def written(records, path):
    writer_for(path)(path, records)
    return path.read_text(encoding="utf-8-sig")


def test_a_cell_keeps_its_type_or_its_shown_text_in_jsonl_and_csv(tmp_path):
    record = {"a": cell_of(-1200.5, "$#,##0.00"), "b": cell_of(42.0), "c": cell_of(True), "d": cell_of(" x ")}
    assert written([record], tmp_path / "a.jsonl") == '{"a": "-$1,200.50", "b": 42, "c": true, "d": " x "}\n'
    assert written([record], tmp_path / "a.csv").splitlines()[1] == '"-$1,200.50","42","TRUE"," x "'


def test_json_values_keep_their_types_in_a_workbook(tmp_path):
    writer_for(path := tmp_path / "a.xlsx")(path, [{"a": True, "b": 1.5, "c": "7", "d": 10**18, "e": [1, None]}])
    assert [cell.value for cell in openpyxl.load_workbook(path).active[2]] == [True, 1.5, "7", str(10**18), "[1, null]"]
