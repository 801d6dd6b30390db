"""Evaluation on example answers or plain text: their log-likelihood, and the model's own greedy answers."""

from collections.abc import Sequence

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.data.thinking import with_thoughts_apart
from tutelage.engine.generate import generate
from tutelage.engine.llm import LLM
from tutelage.evals.metrics.exact_match import can_be_matched, expected_answer
from tutelage.evals.report import SAMPLES, EvalReport
from tutelage.evals.results import Outputs, Results, Sample
from tutelage.evals.runner import SAMPLE_TOKENS, loglikelihood, run_models, with_shots
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, locate
from tutelage.options import EvalOptions


def evaluate_answers(
    model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter, shots: Sequence[Row] = ()
) -> EvalReport:
    return EvalReport.of("answers", run_answers(model, rows, options, reporter, shots))


def run_answers(
    model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter, shots: Sequence[Row] = ()
) -> Results:
    form = load_encoder(locate(model)).thought_format
    rows = [with_thoughts_apart(row, form) for row in rows]
    answers_all = can_be_matched(rows)

    def predict(llm: LLM, examples: Sequence[Row]) -> Outputs:
        asked, encoder, shown = [with_shots(row, examples) for row in rows], llm.encoder, set[int]()

        def max_tokens(i: int, prompt: list[int]) -> int:
            """An answer that will not be shown stops as soon as it is too long to match."""
            limit = len(encoder.example(asked[i].messages, asked[i].tools).tokens[len(prompt) :]) + 4
            limit = max(limit, SAMPLE_TOKENS) if i in shown else limit
            return (options.max_tokens or encoder.with_thinking_budget(limit)) if encoder.thinks else limit

        def answer(outputs: Outputs) -> None:
            wanted = [i for i in outputs if expected_answer(rows[i]) and not outputs[i].sample]
            shown.update(wanted[: SAMPLES - len(shown)])
            wanted = [i for i in wanted if answers_all or i in shown]
            prompts = [encoder.prompt(asked[i].messages[:-1], asked[i].tools) for i in wanted]
            completions = generate(llm.engine, encoder, prompts, list(map(max_tokens, wanted, prompts)))
            for i, own in zip(wanted, completions, strict=True):
                sample = Sample(rows[i].messages[-2]["content"], expected_answer(rows[i]), own.text.strip())
                outputs[i].sample = sample if own.finish else None

        return loglikelihood(llm, asked, options, then=answer)

    return run_models(model, rows, options, reporter, predict, shots)
