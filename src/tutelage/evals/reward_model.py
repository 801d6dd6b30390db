"""Evaluation of a reward model on rankings, against another one or the rule that the longer answer wins."""

from tutelage.console import Reporter
from tutelage.data.examples import choose_max_length, encode_for_scoring
from tutelage.data.rows import Row
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Results
from tutelage.evals.runner import chunks
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.reward_model import RewardModel

BASELINE = '"longer answer wins"'


def evaluate_reward_model(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> EvalReport:
    name, new = _predict(model, rows, options, reporter)
    lengths = {i: Output(scores=list(map(len, rows[i].ranked))) for i in new}
    against, old = _predict(options.against, rows, options, reporter) if options.against else (BASELINE, lengths)
    return EvalReport.of("reward_model", Results(rows, name, "none", new, against, old))


def _predict(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> tuple[str, Outputs]:
    scorer = RewardModel.load(model, options.device)
    length = choose_max_length(options.max_length, scorer.model.config.max_seq_len)
    encoded = encode_for_scoring(rows, scorer.encoder, length).announce("held-out", reporter)
    owners = encoded.places_in(rows)
    outputs = {i: Output() for i in owners}
    for chunk in chunks(len(owners), reporter):
        texts = [example.inputs for example in encoded.examples[chunk]]
        for i, score in zip(owners[chunk], scorer.score_tokens(texts), strict=True):
            outputs[i].scores.append(score)
    return scorer.name, outputs
