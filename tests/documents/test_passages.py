"""Documents as people save them become passages, or are refused with the cause."""

import pytest
from document_files import docx, pdf

from tutelage.console import Terminal
from tutelage.data.file_types import OLE
from tutelage.documents.index import Index
from tutelage.documents.passages import PASSAGE_BYTES
from tutelage.documents.spans import contains, quotation, sentences
from tutelage.errors import UserError


@pytest.fixture
def load(tmp_path):
    def passages(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(own.source, own.text) for own in Index([tmp_path / name], Terminal()).passages]

    return passages


def test_a_pdf_keeps_headings_and_pages_and_loses_its_footers(load, capsys):
    first = [("Leave", 20, 720), ("Holidays", 14, 690), ("Staff get 25 days a year, by arrange-", 10, 670)]
    first += [("ment with their team.", 10, 658), ("Ask early.", 10, 646), ("Unused days are", 10, 610)]
    second = [("lost in March. Nobody is paid for them.", 10, 720), ("Sick days", 14, 690), ("Call by nine.", 10, 670)]
    second += [("- Rest.", 10, 658)]
    pages = [[*page, (f"Acme, page {n}", 8, 30)] for n, page in enumerate([first, second, [("Go home.", 10, 700)]], 1)]
    assert load("a.pdf", pdf(*pages, [(None, 0, 0)])) == [
        (
            "a.pdf, page 1, Leave > Holidays",
            "Staff get 25 days a year, by arrangement with their team. Ask early.\nUnused days are lost in March.",
        ),
        ("a.pdf, page 2, Leave > Holidays", "Nobody is paid for them."),
        ("a.pdf, page 2, Leave > Sick days", "Call by nine.\n- Rest."),
        ("a.pdf, page 3, Leave > Sick days", "Go home."),
    ]
    assert "a.pdf: 1 page with a picture and no text, from page 4" in capsys.readouterr().err


def test_a_word_file_is_read_with_its_changes_accepted_and_its_tables_labelled(load):
    def text(words):
        return f'<w:r><w:t xml:space="preserve">{words}</w:t></w:r>'

    rows = ("Grade", "Days", "Car"), ("B", "25", "no")
    table = "".join("<w:tr>" + "".join(f"<w:tc><w:p>{text(c)}</w:p></w:tc>" for c in row) + "</w:tr>" for row in rows)
    change = f"<w:del><w:r><w:delText>eight</w:delText></w:r></w:del><w:ins>{text('nine.')}</w:ins>"
    heading = f'<w:p><w:pPr><w:pStyle w:val="berschrift1"/></w:pPr>{text("Hours")}</w:p>'
    body = f"{heading}<w:p>{text('We open at ')}{change}</w:p><w:tbl>{table}</w:tbl>"
    assert load("a.docx", docx(body)) == [("a.docx, Hours", "We open at nine.\nGrade: B; Days: 25; Car: no")]


def test_a_web_page_gives_only_what_a_reader_sees(load):
    page = (
        '<html><head><meta charset="windows-1252"><title>x</title></head><nav>Home</nav><h1>Café <b>rules</b></h1>'
        "Tea<br>is <i>free</i>.<script>alert(1)</script> So is café crème.<!-- no --><ul><li>Cups &amp; mugs</ul>"
        "<table><tr><td>Phone<td>555<tr><td>Room<td>12</table>"
    )
    assert load("a.html", page.encode("windows-1252")) == [
        ("a.html, Café rules", "Tea is free. So is café crème.\nCups & mugs\nPhone: 555\nRoom: 12")
    ]


def test_markdown_keeps_placeholders_code_and_a_heading_with_nothing_under_it(load):
    text = "---\ntitle: x\n---\n# A\n## B\nMail <name>@acme.\n```\n# no heading\n```\n## Closed on Sundays\n## C\n"
    assert load("a.md", text + "|Key|Use|\n|-|-|\n|F1|Help|") == [
        ("a.md, A > B", "Mail <name>@acme.\n# no heading"),
        ("a.md, A", "Closed on Sundays"),
        ("a.md, A > C", "Key: F1; Use: Help"),
    ]


@pytest.mark.parametrize(
    "sentence", ["Dr. Ng weighs 2.5 kg of flour. ", "员工每年有二十五天假期。", "x" * 700, "猫" * 700]
)
def test_a_long_paragraph_is_cut_between_sentences_and_loses_nothing(load, sentence):
    texts = [text for _, text in load("a.txt", sentence * 70)]
    assert len(texts) > 1 and max(len(text.encode()) for text in texts) <= PASSAGE_BYTES
    assert "".join(texts).replace(" ", "") == (sentence * 70).replace(" ", "")
    assert len(sentence) > 100 or all(text.startswith(sentence) for text in texts)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf([(None, 0, 0)]), "is a scan.*OCR"),
        ("a.pdf", b"%PDF-1.4\nnothing", "is a damaged PDF"),
        ("a.docx", docx("<w:p>")[:-30], "is a damaged Word file"),
        ("a.docx", docx("<w:p/>"), "holds no text"),
        ("a.doc", OLE + "WordDocument".encode("utf-16-le"), "is a Word file from before 2007"),
        ("a.docx", OLE + "EncryptedPackage".encode("utf-16-le"), "is an Office file with a password"),
        ("a.pdf", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is an image"),
        ("a.md", b"", "holds no text"),
        ("a.csv", b"a,b\n1,2", "is not a document"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_by_name(load, name, content, cause):
    with pytest.raises(UserError, match=f"{name} {cause}"):
        load(name, content)


def test_a_folder_is_searched_and_a_bad_file_in_it_is_reported(tmp_path, capsys):
    files = {
        "hr/leave.md": b"Ask.",
        "scan.PDF": pdf([(None, 0, 0)]),
        ".git/a.md": b"No.",
        "hb.private/report.html": b"Secret.",
        "~$a.docx": b"",
        "a.png": b"",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert [own.document for own in Index([tmp_path], Terminal()).passages] == ["hr/leave.md"]
    said = capsys.readouterr().err
    assert "Left out: scan.PDF is a scan" in said and said.count("Left out") == 1
    with pytest.raises(UserError, match=r"missing\.pdf: No such file"):
        Index([tmp_path / "missing.pdf"], Terminal())


def test_containing_takes_whole_words_in_any_script():
    assert contains("It has 17 VANS, all red.", "17 vans") and contains("每年有二十五天假期", "二十五天")
    assert not any(contains("It has 17 vans, or 1.5 tonnes.", part) for part in ("7", "van", "5", "", "?"))
    assert sentences("Ask Dr. J. Ng. He knows.") == ["Ask Dr. J. Ng. ", "He knows."]


def test_a_quotation_is_the_sentence_or_the_clause_that_answers():
    assert quotation("Leeds has 4 vans. York has 4 lorries.", "How many lorries in York?", "4") == "York has 4 lorries."
    filler = "on so on " * 9
    assert quotation(f"First {filler}, York has 4 lorries, {filler}.", "York?", "4") == "York has 4 lorries"
    cut = quotation(f"{filler}and York has 4 lorries which {filler}.", "Has York lorries?", "4")
    assert cut == "and York has 4 lorries" and quotation(f"{filler} 4 lorries.", "Lorries?", "4") == "4"
