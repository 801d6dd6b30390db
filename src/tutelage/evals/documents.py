"""Evaluation of answers from retrieved passages. Both models are given the same ones."""

from collections.abc import Sequence
from dataclasses import replace

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.data.split import sample
from tutelage.documents.citing import Citations
from tutelage.documents.index import Index
from tutelage.documents.passages import Passage
from tutelage.documents.prompt import declines, grounded_row, question_in
from tutelage.documents.spans import contains, length
from tutelage.engine.clients import LocalClient
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.evals.metrics.grounded import MAX_WORDS, summary
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Sample
from tutelage.evals.runner import chunks, run_models
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions

ANSWER_TOKENS = 96
NO_ANSWER = "(the passages hold no answer)"


def evaluate_with_documents(
    model: Model, rows: list[Row], index: Index, options: EvalOptions, reporter: Reporter
) -> EvalReport:
    """`rows` are prompts. One with no `expected` answer should be declined."""
    if not any(row.expected for row in rows):
        raise UserError("No question has an answer to compare with. Name its column, as in --columns response=Answer.")
    asked = [grounded_row(row, index) for row in sample(rows, options.max_rows, options.seed)]
    return evaluate_reading(model, asked, options, reporter)


def evaluate_reading(
    model: Model, asked: Sequence[tuple[Row, list[Passage]]], options: EvalOptions, reporter: Reporter
) -> EvalReport:
    """As above, for prompts that have their passages, each given with those."""
    rows = [row for row, _ in asked]

    def predict(llm: LLM, _: Sequence[Row]) -> Outputs:
        client, citations, outputs = LocalClient(llm), Citations.of(llm.source), {}
        limit = options.max_tokens or llm.encoder.with_thinking_budget(ANSWER_TOKENS)
        for chunk in chunks(len(rows), reporter):
            answers = client.answer(part := rows[chunk], limit, 0, [0] * len(part))
            for i, answer in enumerate(answers, chunk.start):
                if answer.ending in ("stop", "length"):
                    quote = citations.quote(rows[i].prompt, asked[i][1], answer.text) * (answer.ending == "stop")
                    outputs[i] = _output(rows[i], (answer.text + quote).strip(), citations.decline)
        if not outputs:
            raise UserError(f"No question fits the context of {llm.name} together with its passages.")
        return outputs

    results = run_models(model, rows, options, reporter, predict, with_drift=False)
    report, samples = EvalReport.of("documents", results), results.samples()
    mistakes = [samples[i] for i, output in results.new.items() if not output.values["right"]]
    return replace(report, summary=summary(results), mistakes=mistakes)


def _output(row: Row, answer: str, decline: str) -> Output:
    prompt, expected = row.messages[-1]["content"], row.expected or ""
    question = question_in(prompt)
    holds = contains(answer, expected)
    declined = contains(answer, decline) or (declines(answer, decline) and not holds)
    is_short = length(answer) <= max(MAX_WORDS, 2 * length(expected))
    values = {
        "answerable": bool(expected),
        "retrieved": contains(prompt.removesuffix(question), expected),
        "declined": declined,
        "right": holds and is_short and not declined if expected else declined,
    }
    return Output(sample=Sample(question, expected or NO_ANSWER, answer), values=dict(values))
