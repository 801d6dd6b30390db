"""Evaluation on rankings and thumbs: has the model moved towards the answers that people preferred?"""

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.engine.generate import generate
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.evals.report import SAMPLES, EvalReport
from tutelage.evals.results import Outputs, Results, Sample
from tutelage.evals.runner import SAMPLE_TOKENS, loglikelihood, run_models
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions


def evaluate_preferences(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> EvalReport:
    report = EvalReport.of("preferences", run_preferences(model, rows, options, reporter))
    if not report.agreement:
        reporter.say("The held-out answers all have one label, so nothing can be compared. Raise --eval-rows.")
    return report


def run_preferences(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> Results:
    def predict(llm: LLM, _: object) -> Outputs:
        encoder, engine, outputs = llm.encoder, llm.engine, loglikelihood(llm, rows, options)
        prompts = {i: encoder.opening(rows[i].prompt, rows[i].tools) for i, *_ in by_prompt(rows, outputs)[:SAMPLES]}
        shown = {i: p for i, p in prompts.items() if rows[i].prompt and len(p) + SAMPLE_TOKENS <= engine.max_seq_len}
        limit = encoder.with_thinking_budget(SAMPLE_TOKENS)
        for i, own in zip(shown, generate(engine, encoder, list(shown.values()), limit, raw=True), strict=True):
            expected = "" if rows[i].label is False else rows[i].answers[0]
            outputs[i].sample = Sample(rows[i].prompt[-1]["content"], expected, own.text)
        return outputs

    if not options.against:
        raise UserError("Preference data shows how a model has moved from another. Name that one with --against.")
    return run_models(model, rows, options, reporter, predict)
