"""`tutelage generate`: a teacher writes rows, from documents or from a few examples."""

from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.account import announce
from tutelage.data.output import writer_for
from tutelage.data.reader import read
from tutelage.data.records import Record
from tutelage.documents.files import is_document
from tutelage.documents.index import Index
from tutelage.errors import UserError
from tutelage.formats.files import atomic_write, check_free
from tutelage.methods.journal import journal_for
from tutelage.methods.questions import write_questions
from tutelage.methods.stages import Data
from tutelage.methods.wordings import write_wordings
from tutelage.methods.writer import Writer
from tutelage.options import GenerateOptions


def generate(data: Data, options: GenerateOptions, reporter: Reporter) -> Path:
    out = Path(options.out).expanduser()
    if out.suffix.lower() != ".jsonl":
        raise UserError(f"{out.name} must end in .jsonl.")
    if len(set(map(is_document, data))) > 1:
        raise UserError("Some of these files are documents and some hold rows. Generate from each kind by itself.")
    check_free(out, options.overwrite, data)
    with journal_for(out) as journal:
        records = _records(data, Writer(options, journal, reporter), options, reporter)
        with atomic_write(out) as partial:
            writer_for(out)(partial, records)
    return out


def _records(data: Data, writer: Writer, options: GenerateOptions, reporter: Reporter) -> list[Record]:
    settings = writer, options.max_rows, options.seed
    if data and is_document(data[0]):
        pairs = write_questions(Index(data, reporter, options.encoding).passages, *settings)
        return [pair.record(writer.name) for pair in pairs]
    return write_wordings(announce(read(data, ("answer",), reporter, **options.reading), reporter).rows, *settings)
