"""A file's type, size and encoding."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from tutelage.data.corpus import Corpus
from tutelage.errors import UserError
from tutelage.options import ReadOptions

TABLE = b"question,answer\nQ,A\n"
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "application/vnd.oasis.opendocument.text")
    return file.getvalue()


OTHER_FILES = {
    "a PDF": b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
    "a Word document": zipped("[Content_Types].xml", "word/document.xml"),
    "a Word document,": OLE + "WordDocument".encode("utf-16-le"),
    "a PowerPoint presentation": zipped("ppt/presentation.xml"),
    "an Office file with a password": OLE + "EncryptedPackage".encode("utf-16-le"),
    "an OpenDocument text": zipped("mimetype", "content.xml"),
    "a Rich Text document": rb"{\rtf1\ansi Hello}",
    r"an image \(\.png\)": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    r"an image \(\.jpg\)": b"\xff\xd8\xff\xe0\0\x10JFIF\0",
    "a zip archive.*Unpack": zipped("a.csv"),
    "an archive.*bz.*Unpack": bz2.compress(TABLE),
    "an archive.*xz.*Unpack": lzma.compress(TABLE),
    "a binary file.*sqlite": b"SQLite format 3\0" + bytes(100),
}


@pytest.mark.parametrize("kind", OTHER_FILES)
@pytest.mark.parametrize(("name", "encoding"), [("a.xlsx", None), ("a.txt", "latin-1")])
def test_another_kind_of_file_is_named_whatever_its_extension(load, tmp_path, kind, name, encoding):
    with pytest.raises(UserError, match=f"{name} is {kind}"):
        load(name, OTHER_FILES[kind], encoding=encoding)
    with pytest.raises(UserError, match=f"{name} is {kind}"):
        list(Corpus([tmp_path / name], ReadOptions(encoding=encoding)))


def test_a_gzip_file_that_unpacks_to_too_much_is_refused(load, monkeypatch):
    monkeypatch.setattr("tutelage.data.limits.MAX_BYTES", 10**6)
    with pytest.raises(UserError, match=r"a\.csv\.gz holds more than 1 MB once unpacked"):
        load("a.csv.gz", gzip.compress(TABLE + b" " * 2 * 10**6)[:-4])  # the damaged end is never reached


def test_a_streamed_corpus_refuses_an_endless_line(tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.data.corpus.HEAD", 10)
    monkeypatch.setattr("tutelage.data.corpus.MAX_LINE", 1000)
    (tmp_path / "a.jsonl").write_bytes(gzip.compress(b'{"text": "a"}\n{"text": "' + b"a" * 10**5))
    with pytest.raises(UserError, match=r"a\.jsonl:2: a line may have 1,000 characters"):
        list(Corpus([tmp_path / "a.jsonl"], ReadOptions()))


def test_a_corpus_folder_leaves_out_what_a_run_keeps_there(tmp_path):
    (tmp_path / "model.private").mkdir()
    for name in "a.txt", "model.private/rows.txt":
        (tmp_path / name).write_text(name)
    assert [piece.text for piece in Corpus([tmp_path], ReadOptions())] == ["a.txt"]


@pytest.mark.parametrize("row", [("Où ça ?", "Près de l’église"), ("怎么退款？", "请申请。"), ("Where?", "It’s here")])
@pytest.mark.parametrize("before", [25, 60])
def test_a_stray_line_in_another_encoding_costs_only_its_row(load, said, refused, row, before):
    line = f"{','.join(row)}\n".encode()
    data = load("a.csv", b"question,answer\n" + line * before + b"Caf\xe9s,Oui\n" + line * (60 - before))
    assert (said(data), list(refused(data))) == ([row] * 60, [f"a.csv:{before + 2}"])
    assert "in another encoding than the rest (0xe9)" in data.unusable[0].reason
    assert f"a.csv: lines that are not utf-8, from line {before + 2}: 1" in data.understood


@pytest.mark.parametrize("sign", "½¼¾€£°²µ’–")
def test_one_sign_in_an_english_file_is_windows_1252(load, said, sign):
    table = "question,answer\n" + "How do I unlock a bike?,Scan the code on the handlebar.\n" * 50
    assert said(load("a.csv", f"{table}Time?,About {sign} hour\n".encode("cp1252")))[-1][1] == f"About {sign} hour"


def test_a_late_curly_quote_is_not_read_as_latin_1(load, said):
    table = "question,answer\n" + "Où est le café ?,Près de la gare\n" * 50 + "Et toi ?,C’est ça\n"
    assert said(load("a.csv", table.encode("cp1252")))[-1][1] == "C’est ça"
