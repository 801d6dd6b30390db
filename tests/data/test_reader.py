import gzip
import hashlib
import json
import subprocess
import sys
from importlib.resources import files

import pytest

from tutelage.data.reader import read
from tutelage.errors import UserError

RECORDS = [{"question": "Q", "answer": "A\u2028B"}, {"question": "R", "answer": "C"}]
FIRST, SECOND = (json.dumps(record, ensure_ascii=False) for record in RECORDS)
DEMO = files("tutelage") / "bundled" / "support_desk.csv"


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.json", f"\ufeff{FIRST}\r\n\r\n{SECOND}", ["1", "3"]),
        ("a.jsonl", json.dumps(RECORDS, indent=2), ["2", "6"]),
        ("a.json", f"[{FIRST},\n{SECOND}]", ["1", "2"]),
        ("a.json", f"[\n{FIRST},\n{SECOND},\n]", ["2", "3"]),
        ("a.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS), ["1", "5"]),
        ("a.json", json.dumps({"version": 2, "data": RECORDS}), ["item 1", "item 2"]),
        ("a.txt", f"{FIRST}\n{SECOND}\n", ["1", "2"]),
        ("a.jsonl.gz", gzip.compress(f"{FIRST}\n{SECOND}\n".encode(), mtime=0), ["1", "2"]),
    ],
)
def test_json_is_read_by_what_it_holds(load, name, content, places):
    data = load(name, content)
    assert [row.record for row in data.rows] == RECORDS
    assert [row.place for row in data.rows] == [f"{name}:{place}" for place in places]


def test_a_bad_line_costs_only_its_row(load, said, refused):
    lines = ['{"question": "Q', SECOND, "7", "[" * 100_000, '{"question": "\\ud83d", "answer": "A"}', '{"other": 1}']
    data = load("a.jsonl", "\n".join(lines))
    assert said(data) == [("R", "C")]
    causes = {1: "not valid JSON", 3: "not a number", 4: "nested too deeply", 5: "surrogate", 6: "columns are: other"}
    assert list(refused(data)) == [f"a.jsonl:{line}" for line in causes]
    assert all(cause in refused(data)[f"a.jsonl:{line}"] for line, cause in causes.items())


@pytest.mark.parametrize("text", ["One line.\nAnother line.\n\n" * 300, "A sentence. " * 500, "猫" * 5000])
def test_plain_text_is_cut_at_breaks_and_nothing_is_lost(load, text):
    rows = load("a.txt", text).rows
    assert "".join(row.text for row in rows) == text.rstrip()
    assert all(1900 < len(row.text) <= 2000 and row.text.endswith(text[-2:]) for row in rows[:-1])
    assert rows[1].place == f"a.txt:{len(rows[0].text.split(chr(10)))}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "question,answer\nQ,\n", r"no usable row \(1 read\).\na.csv:2: answer is empty"),
        ("a.json", f"[\n{FIRST},\n{{'question': 1}}\n]", "a.json:3: not valid JSON"),
        ("a.json", f"[\n{FIRST},\n", "cut off"),
        ("a.csv.gz", gzip.compress(b"question,answer", mtime=0)[:-5], "gzip file is damaged"),
        ("a.html", "<p>Hello</p>", "not a format that can be read"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(name, content)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.csv: No such file"):
        read([tmp_path / "gone.csv"])
    with pytest.raises(UserError, match="is a folder"):
        read([tmp_path])


def test_files_are_hashed_and_namesakes_told_apart(tmp_path):
    paths = [tmp_path / folder / "a.txt" for folder in ("old", "new")]
    for path in paths:
        path.parent.mkdir()
        path.write_text(path.parent.name)
    data = read(paths)
    assert [(row.place, row.text) for row in data.rows] == [(f"{paths[0]}:1", "old"), (f"{paths[1]}:1", "new")]
    assert data.hashes == {str(path.resolve()): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def test_the_demo_data_has_distinct_questions_on_twenty_topics(said):
    questions, answers = zip(*said(read([DEMO])), strict=True)
    assert (len(set(questions)), len(set(answers))) == (200, 20)


def test_reading_a_csv_imports_no_heavy_library():
    code = "import sys; from tutelage.data.reader import read; read(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, str(DEMO)], text=True).split()
    assert not {"pyarrow", "openpyxl", "xlrd", "torch"} & set(modules)
