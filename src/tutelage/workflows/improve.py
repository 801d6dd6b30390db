"""From a workspace's feedback to a better model.

One run trains on all of it: SFT for a correction, DPO (Rafailov et al., 2023) for a comparison, and KTO (Ethayarajh et
al., 2024) for a thumb. There is no early stopping, so the held-out feedback stays an unbiased test set.
"""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tutelage.batch import Batch, Item, members
from tutelage.console import Reporter, count
from tutelage.data.examples import Encoded, encode_rows
from tutelage.data.rows import Row
from tutelage.data.split import sample, without_prompts_of
from tutelage.distributed import world
from tutelage.distributed.launch import on_ranks
from tutelage.evals.feedback import evaluate_feedback, undecided
from tutelage.evals.report import EvalReport
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.erasure import quoting, recorded_runs
from tutelage.feedback.identity import is_model
from tutelage.feedback.promotions import Promotion, Promotions
from tutelage.feedback.training_rows import digest, is_held_out, training_rows
from tutelage.feedback.version_1 import matches_digest
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hub import locate
from tutelage.formats.private import REPORT
from tutelage.methods.job import Job, Result, Rows, Weights
from tutelage.methods.kto import thumb_losses, with_mismatches, with_z
from tutelage.methods.stages import DPO
from tutelage.models.transformer import Transformer
from tutelage.options import FitOptions, ImproveOptions, PreferenceOptions
from tutelage.train.folder import latest_record
from tutelage.train.logprobs import target_logprobs
from tutelage.train.preferences import Answers, first_epoch, mean_pair_loss, with_reference
from tutelage.workflows.replay import replay_rows

REPLAY_SHARE = 0.5  # rows of earlier data for each row of feedback
EARLIER_EVAL_ROWS = 100  # to measure forgetting
# It starts from a workspace, not from files, so it is not one of `STAGES`. It keeps the served model's --thinking.
IMPROVE = replace(DPO, name="improve", lr=2e-4, infers_thinking=False)
_METHODS = {"answer": ("correction", "SFT"), "ranking": ("comparison", "DPO"), "thumb": ("thumb", "KTO")}


@dataclass(frozen=True)
class Improvement:
    out: Path | None  # None if there was nothing to train on
    verdict: EvalReport
    switch: Promotion | None = None  # if the model was promoted
    report: Path | None = None
    evaluation_error: str | None = None


def mixed_loss(model: Transformer, batch: Batch, beta: float) -> tuple[Tensor, int]:
    """The summed loss, and the count of rows. An SFT row's loss is a mean over tokens, so each row counts once."""
    losses = []
    for item, logprobs in zip(batch.items, batch.by_item(batch.totals(target_logprobs(model, batch))), strict=True):
        first = members(item)[0]
        if "reference" not in first.columns:
            losses.append(-logprobs[0] / len(first.targets))
            continue
        ratios = logprobs - logprobs.new_tensor([sum(answer.columns["reference"]) for answer in members(item)])
        if len(ratios) > 1:
            losses.append(mean_pair_loss(beta * ratios))
        else:
            sign, z, weight = (first.columns[name][0] for name in ("sign", "z", "weight"))
            losses.append(thumb_losses(ratios[0], sign, z, weight, beta))
    return torch.stack(losses).sum(), len(losses)


@on_ranks
def improve(model: str | Path, options: ImproveOptions, reporter: Reporter) -> Improvement:
    workspace, named = Workspace(options.workspace), locate(model)
    promotions, out = Promotions(workspace, reporter), Path(options.out).expanduser()
    if (current := promotions.in_place_of(named)) != named.name:
        reporter.say(f"Starting from {current}, which was promoted in place of {named.name}.")

    run = world.from_leader(lambda: _run_to_resume(out, workspace, current) if options.resume else {})
    stored = world.from_leader(Entries(workspace).all if run.get("finished") else Entries(workspace).required)
    last = run["last_feedback"] if run else stored[-1].id  # feedback that came later waits for the next run
    entries = [entry for entry in stored if (entry.id or 0) <= (last or 0)]
    train, held = _split(entries, reporter)
    earlier, earlier_held = replay_rows(current, reporter)
    replay = sample(without_prompts_of(held, earlier), round(REPLAY_SHARE * len(train)), options.seed)
    earlier_held = without_prompts_of(train + replay, [row for row in earlier_held if row.kind in ("answer", "text")])

    data_hash, changed = digest(rows := train + held + replay), False
    if run and run["options"]["seed"] == options.seed:  # which chooses `replay`; the job refuses another seed
        [recorded] = run["data"].values()
        changed = recorded != data_hash and not matches_digest(recorded, rows)
        data_hash = data_hash if changed else recorded
    if run.get("finished") and (changed or current not in run["models"]):
        reporter.say(f"{out} is already finished." + " It was trained on feedback that has changed since." * changed)
        result = Result(out, run["verdict"] and EvalReport.from_json(run["verdict"]), report=out / REPORT)
    elif not train:
        return Improvement(None, undecided("a new model", locate(current).short_name, "There is nothing to train on."))
    else:
        if changed:
            reporter.say("The data has changed since this run stopped, so it starts again on what there is now.")
            options = replace(options, resume=False, overwrite=True)
        if replay:
            reporter.say(f"Mixed in: {count(len(replay), 'row')} of the model's earlier training data.")
        inputs = {"data": {str(workspace.path): data_hash}, "eval_data": {}, "last_feedback": last}
        job = Job(IMPROVE, Rows(train + replay, held, inputs), _training_options(current, options), reporter)
        evaluate = partial(evaluate_feedback, earlier=sample(earlier_held, EARLIER_EVAL_ROWS, options.seed))
        with quoting(workspace, out, entries) if world.is_main_process() else nullcontext():
            result = _train(job, evaluate)

    verdict = result.verdict or undecided(out.name, locate(current).short_name, "No feedback was held out.")
    if result.evaluation_error:
        verdict = replace(verdict, reason=f"Evaluating it failed: {result.evaluation_error}")
    promoted = options.promote and verdict.outcome == "better" and world.is_main_process()
    promotion = promotions.promote(current, str(out.resolve())) if promoted else None
    report = result.report if result.report and result.report.exists() else out / REPORT
    return Improvement(out, verdict, promotion, report, result.evaluation_error)


def _run_to_resume(out: Path, workspace: Workspace, model: str) -> dict[str, Any]:
    """The run.json in `out`, if that run started from this model and this workspace's feedback."""
    run = latest_record(out)
    if str(workspace.path) not in run.get("data", {}) and out.resolve() not in recorded_runs(workspace):
        return {}
    start = run["models"] if run.get("stage") == IMPROVE.name else {}
    if not any(is_model(locate(model), name, identity, workspace) for name, identity in start.items()):
        return {}
    return run | {"finished": run["finished"] and not run.get("evaluation_failed") and (out / "config.json").exists()}


def _training_options(model: str, options: ImproveOptions) -> PreferenceOptions:
    shared = {field.name: getattr(options, field.name) for field in fields(FitOptions)}
    shared |= {"thinking": options.thinking}
    return PreferenceOptions(model=model, beta=options.beta, max_length=options.max_length, patience=0, **shared)


def _split(entries: list[Entry], reporter: Reporter) -> tuple[list[Row], list[Row]]:
    rows = training_rows(entries)
    if len({row.label for row in rows if row.kind == "thumb" and not is_held_out(row)}) == 1:
        reporter.say(
            "The thumbs to train on all point one way, so they are left out: learning from them needs both kinds."
        )
        rows = [row for row in rows if row.kind != "thumb"]
    models = ", ".join(sorted({entry.model for entry in entries}))
    for kind, number in Counter(row.kind for row in rows).items():
        noun, method = _METHODS[kind]
        reporter.say(f"{method} on {count(number, noun)}, from feedback on {models}.")
    return [row for row in rows if not is_held_out(row)], [row for row in rows if is_held_out(row)]


def _train(job: Job[PreferenceOptions], evaluate: partial[EvalReport]) -> Result:
    job.encode(job.original.as_served(), partial(encode_rows, skips=False))  # a correction comes with no thought
    examples = [(example,) for example in _of_kind(job.train, "answer", "text").examples]
    thumbs = with_mismatches(_of_kind(job.train, "thumb"))
    rows: list[Answers] = examples + _of_kind(job.train, "ranking").by_row() + thumbs
    first_thumb = len(rows) - len(thumbs)
    job.plan(len(rows), 0)

    def train() -> Weights:
        model, schedule = job.model.trainable(), job.schedule
        preferences = [[index for index in step if index >= len(examples)] for step in first_epoch(schedule)]
        ready = with_reference(model, rows, list(filter(None, preferences)), job.reporter)

        def take(step: int) -> list[Item]:
            indices = schedule.indices(step)
            rated = with_z(model, [ready[index] for index in indices if index >= first_thumb])
            return [*rated, *(ready[index] for index in indices if index < first_thumb)]

        return job.fit(model, partial(mixed_loss, beta=job.options.beta), take, held=list)

    return job.run(train, evaluate)


def _of_kind(encoded: Encoded, *kinds: str) -> Encoded:
    kept = [index for index, row in enumerate(encoded.rows) if row.kind in kinds]
    return replace(encoded, rows=[encoded.rows[i] for i in kept], examples=[encoded.examples[i] for i in kept])
