"""Runs a model and its baseline over held-out rows, through the engine, as they would be served."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tutelage.console import Reporter, count
from tutelage.data.examples import choose_max_length, encode_rows
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import BROKEN
from tutelage.errors import UserError
from tutelage.evals import drift
from tutelage.evals.results import Output, Outputs, Results
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions

SAMPLE_TOKENS = 96
CHUNK = 128  # rows between updates of the progress bar


def run_models[Shot](
    model: Model,
    rows: Sequence[Row],
    options: EvalOptions,
    reporter: Reporter,
    predict: Callable[[LLM, Sequence[Shot]], Outputs],
    shots: Sequence[Shot] = (),
    *,
    with_drift: bool = True,
) -> Results:
    """Only the baseline, `options.against`, gets the few-shot examples. One model is in memory at a time."""
    chats: drift.Chats = []

    def run(each: Model, examples: Sequence[Shot], is_baseline: bool) -> tuple[str, str, Outputs, list[list[float]]]:
        llm = LLM(each, options, reporter)
        llm.encoder = llm.encoder.with_system(options.system)
        outputs = predict(llm, examples)
        chats.extend(drift.sample_chats(llm) if is_baseline and with_drift else [])
        name = f"{llm.name} with {count(len(examples), 'example')}" if examples else llm.name
        return name, llm.quant, outputs, drift.score_chats(llm, chats)

    against, _, old, before = run(options.against, shots, True) if options.against else (None, "", {}, [])
    name, quant, new, after = run(model, (), False)
    return Results(rows, name, quant, new, against, old, drift.kl(before, after))


def max_length(llm: LLM, options: EvalOptions) -> int:
    """Where rows are cut. The KV cache may hold less than the model's context."""
    return min(choose_max_length(options.max_length, llm.engine.model.config.max_seq_len), llm.engine.max_seq_len)


def with_shots(row: Row, shots: Sequence[Row]) -> Row:
    """The row with unscored few-shot examples between its system prompt and its conversation."""
    start = int(row.messages[0]["role"] == "system") if shots else 0
    turns = [turn | {"weight": 0} for shot in shots for turn in shot.messages if turn["role"] != "system"]
    return replace(row, messages=row.messages[:start] + turns + row.messages[start:])


def chunks(total: int, reporter: Reporter, engine: Engine | None = None) -> Iterator[slice]:
    """Slices of the work, under a progress bar. The prefix cache is emptied after each."""
    with reporter.progress("Evaluating", total) as show:
        for start in range(0, total, CHUNK):
            yield slice(start, start + CHUNK)
            if engine:
                engine.scheduler.forget()
            show(min(start + CHUNK, total), "")


def loglikelihood(
    llm: LLM, rows: list[Row], options: EvalOptions, then: Callable[[Outputs], None] = lambda _: None
) -> Outputs:
    """Score the rows' answers. `then` gets each chunk's outputs while their prompts are still cached."""
    encoded = encode_rows(rows, llm.encoder, max_length(llm, options)).announce("held-out", llm.reporter)
    owners = encoded.places_in(rows)
    outputs = {i: Output() for i in owners}
    for chunk in chunks(len(owners), llm.reporter, llm.engine):
        for i, logprobs in zip(owners[chunk], llm.engine.score(encoded.examples[chunk]), strict=True):
            if not sum(logprobs) > -float("inf"):
                raise UserError(BROKEN)
            outputs[i].logprobs.append(logprobs)
        then({i: outputs[i] for i in owners[chunk]})
    return outputs
