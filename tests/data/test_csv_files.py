import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage.errors import UserError


def test_excel_csv_with_bom_crlf_semicolons_and_a_quoted_line_break(load, said):
    data = load("a.csv", '\ufeffquestion;answer;id\r\nPrice, please?;"1,50\r\neach";1\r\nHi;Hello;2\r\n')
    assert said(data) == [("Price, please?", "1,50\neach"), ("Hi", "Hello")]
    assert [row.place for row in data.rows] == ["a.csv:2", "a.csv:4"]
    assert data.understood == [
        "a.csv: CSV with semicolons, utf-8-sig, 2 rows; prompt = question, response = answer; unused columns: id",
        "a.csv: rows with a quoted cell that spans lines: 1",
    ]


def test_cells_stay_text(load, said):
    answers = ["null", "None", "NA", "007", "1e3", "[1]", "x" * 200_000]
    assert said(load("a.csv", "question,answer\n" + "\n".join(f"Q,{a}" for a in answers))) == [
        ("Q", a) for a in answers
    ]


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("gbk", "怎么申请退款？", "请在订单页面申请。"),
        ("utf-16", "猫🙂", "喵"),
        ("cp1252", "Où est le café ?", "C’est à côté, 2 €"),
    ],
)
def test_encodings_are_detected(load, said, encoding, question, answer):
    assert said(load("a.csv", f'question,answer\n{question},"{answer}"\n'.encode(encoding))) == [(question, answer)]


def test_the_whole_file_decides_its_encoding(load, said):
    table = "question,answer\n" + f"Q,{'a' * 1000}\n" * 300 + "Q,café 猫\n"
    assert said(load("a.csv", table))[-1] == ("Q", "café 猫")


def test_a_named_encoding_is_obeyed(load, said):
    table = "question,answer\nQ,é\n".encode("cp850")
    assert said(load("a.csv", table, encoding="cp850")) == [("Q", "é")]
    with pytest.raises(UserError, match=r"a\.csv:2: the text is not utf-8"):
        load("a.csv", table, encoding="utf-8")
    with pytest.raises(UserError, match="not an encoding"):
        load("a.csv", table, encoding="utf-9")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "question\tanswer\nQ, R\tA"),
        ("a.txt", "question\tanswer\nQ, R\tA".encode("utf-16")),
        ("a.CSV", 'question, answer\r"Q, R", "A"\r'),
        ("a.csv", "sep=;\nquestion;answer\n\n;\nQ, R;A;\n"),
        ("a.csv.gz", gzip.compress(b'question,answer\n"Q, R",A', mtime=0)),
    ],
)
def test_ways_of_saving_give_the_same_row(load, said, name, content):
    data = load(name, content)
    assert (said(data), data.unusable) == ([("Q, R", "A")], [])


def test_titles_and_repeated_headers_are_counted(load, said):
    data = load("a.csv", "Questions\nExported,today\n\nquestion,answer\nQ,A\nquestion,answer\nR,B\n")
    assert said(data) == [("Q", "A"), ("R", "B")]
    assert data.understood[1:] == [
        "a.csv: title rows skipped above the header: 2",
        "a.csv: repeated headers and ruled lines skipped: 1",
    ]


def test_ragged_rows_never_shift_data(load, said, refused):
    data = load("a.csv", 'question,answer,note\nQ,A,\nHi, you,Hello,\nQ A,note\nR,B,\n"So" what,C,\nS,"cut off\n')
    assert said(data) == [("Q", "A"), ("R", "B")]
    assert list(refused(data)) == ["a.csv:3", "a.csv:4", "a.csv:6", "a.csv:7"]
    assert "4 cells but the header names 3" in refused(data)["a.csv:3"]


@pytest.mark.parametrize("rest", ["S,C\n", 'S,C\nT,"D, E"\n'])
def test_an_unclosed_quote_never_swallows_rows(load, rest):
    with pytest.raises(UserError, match=r"a\.csv:3: a quote opened in this row is not closed"):
        load("a.csv", 'question,answer\nQ,A\nR,"B\n' + rest)


def test_a_tsv_that_does_not_quote_keeps_its_quotes(load, said):
    data = load("a.tsv", 'text\tlabel\n"Jaws" is good\tyes\n"Never closed\tno\nFine\tyes\n')
    assert said(data) == [('"Jaws" is good', "yes"), ('"Never closed', "no"), ("Fine", "yes")]


CELLS = st.text(',;\t|"\n é猫x0', max_size=8).map(lambda middle: f"<{middle}>")


@settings(
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t|"))
def test_what_a_csv_writer_wrote_reads_back(load, said, rows, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert said(load("a.csv", table.getvalue(), encoding="utf-8")) == rows
