"""Files as people and programs save them."""

import csv
import gzip
import io
import json
from datetime import time

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import chat

from tutelage.errors import UserError

ROWS = [("Q", "A"), ("R", "B")]
reusing_fixtures = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def log(times, turns="assistant:B user:R assistant:A user:Q"):
    rows = [(1, when, *turn.split(":")) for when, turn in zip(times, turns.split(), strict=True)]
    return [("conversation_id", "time", "role", "content"), *rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"question": {"0": "Q", "1": "R"}, "answer": {"0": "A", "1": "B"}}'),
        ("a.json", '{"question": ["Q", "R"], "answer": ["A", "B"]}'),
        ("a.json", '{"x1": {"question": "Q", "answer": "A"}, "x2": {"question": "R", "answer": "B"}}'),
        ("a.csv", "\ufeffquestion,answer\nQ,A\n\ufeffquestion,answer\nR,B\n"),
        ("a.txt", "| question | answer |\n|---|:---:|\n| Q | A |\n| R | B |\n"),
        ("a.csv", table(["messages"], *([chat(*row)] for row in ROWS))),
        ("a.csv", table(["prompt", "completion"], *([chat(*row)[:1], chat(*row)[1:]] for row in ROWS))),
        ("a.csv", table(["prompt", "completion"], *([json.dumps(chat(q)), a] for q, a in ROWS))),
        ("a.csv", "Conversation ID;Role;Message\n1;User:;Q\n2;ｕｓｅｒ;R\n1; Agent ;A\n2;BOT.;B\n2;user;\n"),
    ],
)
def test_other_programs_ways_of_saving_give_the_same_rows(load, said, name, content):
    data = load(name, content)
    assert (said(data), data.unusable) == (ROWS, [])


def test_what_only_looks_like_columns_or_messages_stays_one_row(load, said):
    assert said(load("a.json", [{"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}])) == [("Q", "A")]
    dialogue = json.dumps(chat("Q", "A"))
    assert said(load("a.json", [{"prompt": dialogue, "completion": dialogue}])) == [(dialogue, dialogue)]


def test_a_pair_that_lost_its_prompt_is_not_plain_text(load, refused):
    pair = {"chosen": "A", "rejected": "B"}
    assert refused(load("a.jsonl", [pair | {"prompt": "Q"}, pair])) == {
        "a.jsonl:2": "it has no prompt, as other rows do"
    }


@pytest.mark.parametrize("answer", ["1,50 €", "½ inch", "~{abcd~}"])
def test_one_sign_does_not_suggest_a_rare_encoding(load, said, answer):
    assert said(load("a.csv", f"question;answer\nPreis?;{answer}\n".encode("cp1252"))) == [("Preis?", answer)]


@pytest.mark.parametrize(
    "times",
    [
        ["13/03/2024 00:02", "13/03/2024 00:01", "12/03/2024 23:59", "12/03/2024 23:58"],
        ["3/4/24 1:00 PM", "3/4/24 12:59 PM", "3/4/24 10:00 AM", "3/4/24 9:59 AM"],
        ["1 Feb 2024 00:01", "31 Jan 2024 23:59", "31 Jan 2024 23:58", "31 Jan 2024 9:00"],
        ["2024年4月1日 9:01", "2024年3月10日 9:00", "2024/3/9 9:01", "2024/3/9 9:00"],
        ["2024-01-31 09:01"] * 2 + ["2024-01-31 09:00"] * 2,
    ],
)
def test_a_log_with_the_newest_first_is_put_in_order_however_times_are_written(load, said, times):
    assert said(load("a.csv", table(*log(times)))) == [("Q", "A", "R", "B")]


def test_a_logs_rounds_may_run_backwards_while_their_messages_do_not(load, said):
    rows = log([time(9, 1)] * 2 + [time(9)] * 2, "user:R assistant:B user:Q assistant:A")
    assert said(load("a.xlsx", workbook(*rows))) == [("Q", "A", "R", "B")]


def test_a_logs_order_is_never_guessed_in_silence(load):
    with pytest.raises(UserError, match=r"a\.csv:2: .* time 01/04/2024 has the day or the month first"):
        load("a.csv", table(*log(["01/04/2024", "02/03/2024"], "user:Q assistant:A")))
    data = load("a.csv", table(*log(["earlier", "just now"], "user:Q assistant:A")))
    assert "left in the file's order, since time is not a number or a time" in data.understood[-1]


def test_a_merged_cell_is_found_in_a_table_that_starts_further_in(load, said):
    book = openpyxl.Workbook()
    for cell, text in {"C3": "question", "D3": "answer", "C4": "Q", "D4": "A", "C5": "R"}.items():
        book.active[cell] = text
    book.active.merge_cells("D4:D5")
    book.save(file := io.BytesIO())
    data = load("a.xlsx", file.getvalue())
    assert (said(data), data.rows[1].place) == ([("Q", "A"), ("R", "A")], "a.xlsx:5")


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def saved(rows, encoding="utf-8"):
    records = [{"Question": question, "answer ": answer} for question, answer in rows]
    return {
        "a.csv": table(["Our FAQ"], [], records[0], *rows).encode(encoding),
        "a.jsonl": "\r\n".join(json.dumps({"messages": chat(*row)}, ensure_ascii=False) for row in rows).encode(
            encoding
        ),
        "a.json": json.dumps(records, indent=1).encode(encoding),
        "a.xlsx": workbook(list(records[0]), *rows),
        "a.parquet": parquet(records),
    }


FILES = saved(ROWS)
PIECES = [*",;\t|\"'\n \\[{:é猫🙂\u2028", "007", "null", "1,50", "answer", "//", "```", "\ufeff"]
CELLS = st.sampled_from(["007", "null", "1,50", "TRUE"]) | st.lists(st.sampled_from(PIECES), max_size=6).map(
    lambda pieces: f"<{''.join(pieces)}>"
)


@reusing_fixtures
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_rows_read_back_from_every_format(load, said, rows, encoding, zipped):
    rows = [tuple(cell.replace("\n\ufeff", "\n") for cell in row) for row in rows]  # as if two files were joined there
    for name, content in saved(rows, encoding).items():
        assert said(load(name + ".gz" * zipped, gzip.compress(content) if zipped else content)) == rows


@settings(reusing_fixtures, max_examples=200)
@given(st.sampled_from(list(FILES)), st.floats(0, 1), st.integers(0, 9), st.sampled_from(["", *PIECES]))
def test_a_damaged_file_is_read_or_refused_by_name(load, name, where, lost, added):
    content = FILES[name]
    at = int(where * len(content))
    try:
        assert load(name, content[:at] + added.encode() + content[at + lost :]).rows
    except UserError as error:
        assert name in str(error)
