"""What the verdicts share: a model run over held-out rows through the engine, as it would be served."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from dataclasses import replace

from tutelage.console import count, progress
from tutelage.data.examples import choose_max_length, encode_rows
from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.engine.assistant import Assistant
from tutelage.engine.engine import Engine
from tutelage.engine.sampling import BROKEN
from tutelage.errors import UserError
from tutelage.evals.verdict import Metric
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions

SAMPLES, SAMPLE_TOKENS = 8, 96
CHUNK = 128  # rows between updates of the progress bar

Scores = dict[int, list[list[float]]]  # by the index of a row: the log-probabilities of each of its answers' tokens


def load(model: Model, options: EvalOptions) -> tuple[Assistant, int]:
    """The model, and the length at which its rows are cut."""
    assistant = Assistant(model, options)
    assistant.encoder = assistant.encoder.with_system(options.system)
    engine = assistant.engine  # whose cache may hold less than the model's context
    return assistant, min(choose_max_length(options.max_length, engine.model.config.context), engine.context)


def with_shots(row: Row, shots: Sequence[Row]) -> Row:
    """The row with examples between its system prompt and its conversation. They are context, and are not scored."""
    start = int(row.messages[0]["role"] == "system") if shots else 0
    turns = [turn | {"weight": 0} for shot in shots for turn in shot.messages if turn["role"] != "system"]
    return replace(row, messages=row.messages[:start] + turns + row.messages[start:])


def shown_as(name: str, shots: Sized) -> str:
    return f"{name} with {count(len(shots), 'example')}" if shots else name


def chunks(total: int, engine: Engine | None = None) -> Iterator[slice]:
    """Parts of the work, under a progress bar. The engine's cache is emptied of rows that never return."""
    with progress("Evaluating", total) as show:
        for start in range(0, total, CHUNK):
            yield slice(start, start + CHUNK)
            if engine:
                engine.scheduler.forget()
            show(min(start + CHUNK, total), "")


def score(
    assistant: Assistant, rows: list[Row], max_length: int, then: Callable[[list[int]], None] | None = None
) -> Scores:
    """A row that the model cannot take is missing. `then` gets each chunk's rows while their prompts are cached."""
    encoded = encode_rows(rows, assistant.encoder, max_length).announce("held-out")
    owners, scores = encoded.places_in(rows), defaultdict(list)
    for chunk in chunks(len(owners), assistant.engine):
        for index, logprobs in zip(owners[chunk], assistant.engine.score(encoded.examples[chunk]), strict=True):
            if not sum(logprobs) > -float("inf"):
                raise UserError(BROKEN)
            scores[index].append(logprobs)
        if then:
            then(owners[chunk])
    return scores


def in_common(ours: Collection[int], theirs: Collection[int] | None) -> list[int]:
    """The rows that both models could take."""
    if shared := [i for i in ours if theirs is None or i in theirs]:
        return shared
    raise UserError("No row is usable by both models, so they cannot be compared.")


def loss(rows: list[Row], indices: list[int], new: Scores, old: Scores | None) -> Metric:
    """Both losses are over the new model's count of tokens, so they compare even if the tokenizers differ."""
    groups = by_prompt(rows, indices)

    def totals(scores: Scores) -> list[float]:
        return [-sum(sum(answer) for i in group for answer in scores[i]) for group in groups]

    counts = [sum(len(answer) for i in group for answer in new[i]) for group in groups]
    return Metric.of_sums(totals(new), totals(old) if old else None, counts)
