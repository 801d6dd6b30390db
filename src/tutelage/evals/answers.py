"""Evaluation on example answers or plain text: their log-likelihood, and the model's own greedy answers."""

from collections.abc import Sequence

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.data.thinking import with_thoughts_apart
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import Sampler, SamplingParams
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

        def answer(outputs: Outputs) -> None:
            """An answer that will not be shown stops as soon as it is too long to match."""
            wanted, replies = [i for i in outputs if expected_answer(rows[i]) and not outputs[i].sample], {}
            shown.update(wanted[: SAMPLES - len(shown)])
            for i in (i for i in wanted if answers_all or i in shown):
                prompt = encoder.prompt(asked[i].messages[:-1], asked[i].tools)
                limit = len(encoder.example(asked[i].messages, asked[i].tools).tokens[len(prompt) :]) + 4
                limit = max(limit, SAMPLE_TOKENS) if i in shown else limit
                if encoder.thinks:
                    limit = options.max_tokens or encoder.with_thinking_budget(limit)
                if (limit := min(limit, llm.engine.max_seq_len - len(prompt))) > 0:
                    replies[i] = llm.reply(prompt, Sampler(SamplingParams(temperature=0)), limit)
            for i, text in zip(replies, llm.answers(list(replies.values())), strict=True):
                outputs[i].sample = Sample(rows[i].messages[-2]["content"], expected_answer(rows[i]), text.strip())

        return loglikelihood(llm, asked, options, then=answer)

    return run_models(model, rows, options, reporter, predict, shots)
