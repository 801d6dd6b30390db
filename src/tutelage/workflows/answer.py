"""A model's answer to every row of a file, beside the user's own columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, repeat
from itertools import count as numbers
from pathlib import Path

from tutelage.console import Reporter, count
from tutelage.data.account import announce
from tutelage.data.output import writer_for
from tutelage.data.reader import position, read
from tutelage.data.records import Record
from tutelage.data.rows import Row
from tutelage.data.stages import PROMPTS
from tutelage.documents.citing import Citations
from tutelage.documents.passages import Passage
from tutelage.documents.prompt import grounded_row, open_index
from tutelage.engine.clients import CHUNK, Answer, LocalClient, Seeds
from tutelage.engine.llm import LLM
from tutelage.formats.files import atomic_write, check_free
from tutelage.methods.journal import answer_all, journal_for
from tutelage.methods.stages import Data
from tutelage.options import AnswerOptions
from tutelage.rl.agent import AgentClient
from tutelage.rl.toolbox import Toolbox

ANSWER_TOKENS = 512
DECIMALS = 4  # of a probability
_NOTES = {"stop": "", "length": "cut off at --max-tokens"}


class _LabelClient(LocalClient):
    """Adds the labels' probabilities to each answer that is a label."""

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]:
        llm, classifier = self.llm, self.llm.classifier
        assert classifier
        for chunk in batched(zip(rows, super().answer(rows, max_tokens, temperature, seeds), strict=True), CHUNK):
            labelled = {
                i: row.prompt
                for i, (row, own) in enumerate(chunk)
                if own.ending == "stop"
                and not row.tools
                and len(llm.encoder.prompt(row.prompt)) + classifier.longest <= llm.engine.max_seq_len
            }
            found = dict(zip(labelled, llm.classify_many(list(labelled.values())), strict=True))
            for i, (_, own) in enumerate(chunk):
                rounded = {label: round(chance, DECIMALS) for label, chance in found.get(i, {}).items()}
                yield own._replace(probabilities=rounded or None)


def answer(model: str | Path, data: Data, options: AnswerOptions, reporter: Reporter) -> Path:
    out = Path(options.out).expanduser()
    write = writer_for(out)
    check_free(out, options.overwrite, data)
    with journal_for(out) as journal:
        found = _answer_rows(model, data, options, reporter, journal)
        with atomic_write(out) as partial:
            write(partial, _with_answer_columns(found))
    for note, number in Counter(filter(None, (_note(result) for _, result in found))).most_common(3):
        reporter.say(f"{count(number, 'row')}: {note}")
    return out


def _answer_rows(
    model: str | Path, data: Data, options: AnswerOptions, reporter: Reporter, journal: Path
) -> list[tuple[Record, Answer]]:
    datasets = [announce(read([path], PROMPTS, reporter, **options.reading), reporter) for path in data] or [read([])]
    toolbox = Toolbox.of(options, reporter)
    llm = LLM(model, options, reporter)
    llm.encoder = llm.encoder.with_system(options.system)
    rows = [row for dataset in datasets for row in dataset.rows]
    if index := open_index(options.documents, [llm.source], reporter):
        rows, passages = map(list, zip(*(grounded_row(row, index) for row in rows), strict=True))
    client = (_LabelClient if llm.classifier else LocalClient)(llm, reads_calls=True)
    identity: tuple[object, ...] = llm.source.identity(), llm.description, options.system
    if toolbox:
        client, identity = AgentClient(llm, toolbox), (*identity, toolbox.schemas, toolbox.max_turns)
    elif llm.classifier:
        identity += (llm.classifier.temperature,)
        if llm.classifier.temperature is None:
            reporter.say(f"{llm.name} was not calibrated on held-out rows, so its probabilities may be too confident.")
    limit = options.max_tokens or llm.encoder.with_thinking_budget(ANSWER_TOKENS)
    answers = iter(answer_all(client, rows, journal, limit, options.temperature, options.seed, identity, reporter))
    if index:
        answers = map(_with_sources, repeat(Citations.of(llm.source)), rows, passages, answers)

    found: list[tuple[Record, Answer]] = []
    for dataset in datasets:  # a row that has no prompt keeps its place, so that the files line up
        own = [(row.place, row.record, next(answers)) for row in dataset.rows]
        own += [(row.place, row.record or {}, Answer("", row.reason)) for row in dataset.unusable]
        found += [(record, result) for _, record, result in sorted(own, key=lambda item: position(item[0]))]
    return found


def _with_sources(citations: Citations, row: Row, passages: Sequence[Passage], result: Answer) -> Answer:
    text = result.text + citations.quote(row.prompt, passages, result.text) * (result.ending == "stop")
    names = dict.fromkeys(passage.source for passage in citations.sources(passages, text))
    return result._replace(text=text, sources="\n".join(names) if text else "")


def _with_answer_columns(found: list[tuple[Record, Answer]]) -> list[Record]:
    """If the user already has a `model_answer` column, the new ones are `model_answer_2` and so on."""
    columns: dict[str, Sequence[object]] = {"model_answer": [result.text for _, result in found]}
    if any(result.probabilities for _, result in found):
        columns["model_probability"] = [(result.probabilities or {}).get(result.text.strip()) for _, result in found]
    for name, cells in (
        ("label_probabilities", [result.probabilities for _, result in found]),
        ("tool_calls", [list(result.calls) for _, result in found]),
        ("model_sources", [result.sources for _, result in found]),
        ("model_reasoning", [result.thought for _, result in found]),
        ("model_note", [_note(result) for _, result in found]),
    ):
        columns |= {name: cells} if any(cells) else {}
    taken, ends = {column for record, _ in found for column in record}, ("" if n == 1 else f"_{n}" for n in numbers(1))
    end = next(end for end in ends if not taken & {name + end for name in (*columns, "model_note")})
    return [record | {name + end: cells[i] for name, cells in columns.items()} for i, (record, _) in enumerate(found)]


def _note(result: Answer) -> str:
    return _NOTES.get(result.ending, result.ending)
