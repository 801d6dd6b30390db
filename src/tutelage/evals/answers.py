"""Evaluation on example answers or plain text: their log-likelihood, and the model's own greedy answers."""

from collections.abc import Sequence
from dataclasses import replace

from tutelage.console import Reporter
from tutelage.data.examples import encode_rows
from tutelage.data.rows import Row
from tutelage.data.split import sample
from tutelage.data.task_kind import LABEL_BYTES, LABEL_WORDS, TaskKind, final_answer, task_kind
from tutelage.data.thinking import with_thoughts_apart
from tutelage.engine.clients import MALFORMED, LocalClient
from tutelage.engine.llm import LLM
from tutelage.evals import probes
from tutelage.evals.matching import CLOSED_SETS, AnswerKind, as_text
from tutelage.evals.report import SAMPLES, EvalReport
from tutelage.evals.results import Output, Outputs, Results, Sample
from tutelage.evals.runner import SAMPLE_TOKENS, chunks, loglikelihood, max_length, run_models, with_shots
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, locate
from tutelage.formats.record import read_record
from tutelage.options import EvalOptions

FREE_TEXT_TOKENS, GENERAL_TOKENS = 256, 32
FREE_TEXT_ROWS, UNKNOWN_ROWS = 32, 200  # answered; without training rows, "free text" may be stock replies
TRAINING_ROWS = 48  # asked again, to compare with the held-out ones


def evaluate_answers(
    model: Model,
    rows: list[Row],
    options: EvalOptions,
    reporter: Reporter,
    shots: Sequence[Row] = (),
    training: Sequence[Row] = (),
) -> EvalReport:
    """`training` is the rows that the model was tuned on, where they are known."""
    return EvalReport.of("answers", run_answers(model, rows, options, reporter, shots, training))


def run_answers(
    model: Model,
    rows: list[Row],
    options: EvalOptions,
    reporter: Reporter,
    shots: Sequence[Row] = (),
    training: Sequence[Row] = (),
) -> Results:
    form, run = load_encoder(source := locate(model)).thought_format, read_record(source.folder)
    most_written = FREE_TEXT_ROWS if training else UNKNOWN_ROWS
    rows = [with_thoughts_apart(row, form) for row in rows]
    training = [with_thoughts_apart(row, form) for row in training if row.kind != "prompt"]
    kind, decline = _kind(rows, training, run.get("task")), run.get("options", {}).get("decline")
    questions, seen = _questions(rows, kind), sample(training, TRAINING_ROWS, 0)
    if kind == "free text":
        kept = sample(list(questions), most_written, options.seed)
        questions = {i: questions[i] for i in sorted(kept)}
    known = {as_text(row.messages[-1]) for row in [*questions.values(), *_questions(seen, kind).values()]}
    known |= {*map(final_answer, training)} if kind in CLOSED_SETS else set()
    probed: list[dict[str, Outputs]] = []  # the baseline's, if there is one, and then the model's

    def predict(llm: LLM, examples: Sequence[Row]) -> Outputs:
        limit, shown = _max_tokens(llm, kind, [*known, decline or ""]), list(questions)[:SAMPLES]

        def answer(outputs: Outputs) -> None:
            """An answer that will not be shown stops as soon as it is too long to match."""
            tokens = {i: max(limit, SAMPLE_TOKENS * (i in shown)) for i in questions if i in outputs}
            for most in set(tokens.values()):
                asked = {i: with_shots(questions[i], examples) for i in tokens if tokens[i] == most}
                for i, output in _write(llm, asked, most, options).items():
                    outputs[i].sample, outputs[i].expected, outputs[i].written = (
                        output.sample,
                        output.expected,
                        output.written,
                    )

        outputs = loglikelihood(llm, [with_shots(row, examples) for row in rows], options, then=answer)
        probed.append(probe(llm, limit, is_baseline=bool(options.against) and not probed) if questions else {})
        return outputs

    def probe(llm: LLM, limit: int, is_baseline: bool) -> dict[str, Outputs]:
        def ask(asked: dict[int, Row], tokens: int = limit) -> Outputs:
            parts = (dict(list(asked.items())[chunk]) for chunk in chunks(len(asked), reporter))
            return {i: output for part in parts for i, output in _write(llm, part, tokens, options).items()}

        found = {}
        if kind == "stock replies":
            found["second turn"] = ask(probes.second_turns(questions))
        if training and not is_baseline:
            found["training"] = _scored(llm, seen, options) if kind == "free text" else ask(_questions(seen, kind))
        llm.encoder = llm.encoder.with_thinking(False)  # to keep the rest quick
        if kind in CLOSED_SETS and is_baseline and not shots and (examples := probes.few_shot_examples(llm, training)):
            found["few-shot"] = ask({i: with_shots(row, examples) for i, row in questions.items()})
        if decline or kind not in ("labels", "JSON records"):
            tokens = GENERAL_TOKENS + len(llm.encoder.texts([decline or ""])[0])
            found["general"] = ask(probes.general_questions(), tokens)
        return found

    results = run_models(model, rows, options, reporter, predict, shots)
    results.kind, results.training, results.decline = kind if questions else None, training, decline and decline.strip()
    results.new_probes, results.old_probes = probed[-1], probed[0] if options.against else {}
    return results


def _kind(rows: Sequence[Row], training: Sequence[Row], stored: TaskKind | None) -> AnswerKind:
    """A test file with one row for each label or reply looks like free text, so the model's run.json has a say."""
    if (kind := task_kind(training or rows)) == "free text" and not training:
        kind = stored or kind
    answers = filter(None, map(final_answer, rows))
    short = sum(len(answer.encode()) <= LABEL_BYTES and len(answer.split()) <= LABEL_WORDS for answer in answers)
    return "short answers" if kind == "free text" and short >= 0.9 * len(rows) else kind


def _questions(rows: Sequence[Row], kind: AnswerKind) -> dict[int, Row]:
    """Each row up to the turn that the model must write: its first tool call in a task of those, or else its last."""
    questions = {}
    for i, row in enumerate(rows):
        calls = [at for at, turn in enumerate(row.messages) if at and "tool_calls" in turn and turn.get("weight", 1)]
        if calls and kind == "tool calls":
            questions[i] = replace(row, messages=row.messages[: calls[0] + 1])
        elif final_answer(row):
            questions[i] = row
    return questions


def _max_tokens(llm: LLM, kind: AnswerKind, answers: list[str]) -> int:
    """Room for the longest right answer. A record or a call may be spaced otherwise, or have fields too many."""
    longest = max(map(len, llm.encoder.texts(answers)))
    if kind in ("JSON records", "tool calls"):
        return 2 * longest + 48
    return FREE_TEXT_TOKENS if kind == "free text" else longest + 8


def _write(llm: LLM, rows: dict[int, Row], limit: int, options: EvalOptions) -> Outputs:
    """Greedy answers. A prompt that is too long has none, and a call that cannot be read is a wrong call."""
    limit = (options.max_tokens or llm.encoder.with_thinking_budget(limit)) if llm.encoder.thinks else limit
    answers, outputs = LocalClient(llm, reads_calls=True).answer(list(rows.values()), limit, 0, [0] * len(rows)), {}
    for (i, row), answer in zip(rows.items(), answers, strict=True):
        if answer.ending == MALFORMED:
            answer = answer._replace(calls=[{"function": {"name": "(malformed call)", "arguments": {}}}])
        elif answer.ending not in ("stop", "length"):
            continue
        expected, written = row.messages[-1], answer.message()
        shown = Sample(row.messages[-2]["content"], as_text(expected), as_text(written))
        outputs[i] = Output(sample=shown, expected=expected, written=written)
    return outputs


def _scored(llm: LLM, rows: list[Row], options: EvalOptions) -> Outputs:
    examples = encode_rows(rows, llm.encoder, max_length(llm, options)).examples
    return {i: Output([logprobs]) for i, logprobs in enumerate(llm.engine.score(examples))}
