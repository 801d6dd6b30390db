"""What every training stage does before and after it trains: read, split, claim the folder, and report."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from torch import Tensor

from tutelage.batch import Item, common_length
from tutelage.console import Reporter
from tutelage.data.account import announce
from tutelage.data.examples import Encoded, choose_max_length, encode_rows
from tutelage.data.reader import read
from tutelage.data.rows import Dataset, Kind, Row
from tutelage.data.thinking import choose_thinking
from tutelage.distributed import world
from tutelage.distributed.placement import Objective, Placement
from tutelage.errors import UserError
from tutelage.evals.report import QUOTING, EvalReport
from tutelage.feedback.promotions import check_replaceable
from tutelage.formats import private
from tutelage.formats.files import read_log
from tutelage.formats.hf_model import announce_text_only, check_head, load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source, locate
from tutelage.methods.defaults import resolve
from tutelage.methods.stages import Data, Stage
from tutelage.options import EvalOptions, FolderOptions, TrainOptions, is_on
from tutelage.report.page import check_is_report, write_report
from tutelage.text.chat import ChatEncoder
from tutelage.train.fit import fit
from tutelage.train.folder import Record, RunFolder
from tutelage.train.memory import plan_memory
from tutelage.train.plan import Schedule, choose_rows, describe
from tutelage.train.preferences import Answers, first_epoch, with_reference
from tutelage.train.run import check_tensorboard, read_metrics
from tutelage.train.trainable_model import TrainableModel

Weights = dict[str, Tensor]

_EVAL_OPTIONS = ["system", "thinking", "max_length", "device", "seed", "reward", "max_tokens", "temperature"]
_EVAL_OPTIONS += ["tools", "max_turns", "tool_timeout", "rubric", "judge_model"]


@dataclass(frozen=True)
class Result:
    out: Path
    verdict: EvalReport | None  # None if no rows were held out
    stopped: str | None = None  # why a guard ended the run
    report: Path | None = None  # the page with the answers, in the private folder
    evaluation_error: str | None = None  # why there is no verdict, though rows were held out


class Rows(NamedTuple):
    train: list[Row]
    held: list[Row]
    inputs: dict[str, Any]  # the data's hashes, for run.json


def open_folder(options: FolderOptions, model: str | None, reporter: Reporter) -> RunFolder:
    return RunFolder(options, model, check_replaceable, reporter)


def read_rows(kinds: tuple[Kind, ...], data: Data, options: TrainOptions, reporter: Reporter) -> Rows:
    def dataset(paths: Data) -> Dataset:
        return announce(read(paths, kinds, reporter, **options.reading), reporter)

    main, given = dataset(data), dataset([options.eval_data]) if options.eval_data else None
    train, held = choose_rows(main.rows, given.rows if given else None, options, reporter)
    return Rows(train, held, {"data": main.hashes, "eval_data": given.hashes if given else {}})


class Job[Options: TrainOptions]:
    """One run of a stage. Call `encode`, then `plan`, then `run`. Only `run` writes files."""

    def __init__(
        self, stage: Stage, data: Data | Rows, options: Options, reporter: Reporter, start: Source | None = None
    ) -> None:
        """`start` takes the place of `options.model`."""
        self.stage, self.reporter, self.folder = stage, reporter, open_folder(options, options.model, reporter)
        rows = data if isinstance(data, Rows) else read_rows(stage.kinds, data, options, reporter)
        self.train_rows, self.held_rows, self._hashes = rows
        self.chats = any(row.messages for row in self.train_rows)
        self.extra_config: dict[str, Any] = {}  # for the tuned model's config.json

        self.source = start or locate(options.model)
        self.config, original = load_config(self.source), load_encoder(self.source)
        if not stage.scalar:
            check_head(self.source, scalar=False)
        if options.system and not (original.template or stage.adds_template):
            raise UserError("--system needs a chat template, and this model has none. `tutelage sft` gives it one.")
        self.max_length = choose_max_length(options.max_length, self.config.max_seq_len)
        thinking = choose_thinking(original, rows.train if stage.infers_thinking else [], options.thinking, reporter)
        self.original = original.with_thinking(is_on(thinking))
        self.options = replace(options, model=self.source.name, max_length=self.max_length, thinking=thinking)

    def encode(self, encoder: ChatEncoder, how: Callable[..., Encoded] = encode_rows) -> None:
        self.encoder = encoder
        self.train = how(self.train_rows, encoder, self.max_length).announce("training", self.reporter)
        self.held = how(self.held_rows, encoder, self.max_length)
        if self.held_rows:
            self.held.announce("held-out", self.reporter)
        train, held = (len(part.distinct_rows()) for part in (self.train, self.held))
        self.reporter.say(f"Rows: {train:,} to train on, {held:,} held out.")

    def plan(self, items: int, held: int, written: int = 0, others: float = 0, **decided: Any) -> None:
        """Fill in the default options for this many training and held-out items, and plan the steps and the memory.

        `written` is the most tokens generated after a prompt. `others` is the bytes that other models take.
        """
        self.options = options = resolve(self.stage, replace(self.options, **decided), self.config, items)
        self.schedule = Schedule(items, held, options)
        by_row = self.train.by_row()
        lengths = ([len(example.tokens) for example in examples] for examples in by_row)
        rows = zip(self.train.distinct_rows(), lengths, strict=True)
        longest = max(sum(own) if row.ranked else max(own) for row, own in rows)  # a ranking is never split
        starts = sorted(examples[0].tokens for examples in by_row)
        prefix = median_low([0, *starmap(common_length, pairwise(starts))])
        self.reporter.say(str(plan := plan_memory(self.config, options, written + longest, others, prefix)))
        self.model = TrainableModel(
            self.source, self.original, self.encoder, options, self.stage.scalar, plan, self.stage.temperature(options)
        )

    def with_reference(self, model: Placement, rows: list[Answers], held: list[Answers]) -> list[list[Answers]]:
        """The training and the held-out rows, with the log-probabilities that the model gives them before training."""
        parts = (rows, first_epoch(self.schedule)), (held, [list(range(len(held)))])
        return [with_reference(model, part, batches, self.reporter) for part, batches in parts]

    def fit(
        self,
        model: Placement,
        objective: Objective,
        take: Callable[[int], Sequence[Item]],
        held: Callable[[], Sequence[Item]],
        criterion: Objective | None = None,
        earliest: int = 0,
    ) -> Weights:
        """The weights that did best on the items of `held()`. `take(step)` gives a step's items."""
        self.reporter.say(describe(self.options, self.schedule))
        settings = self.schedule, self.folder, self.options
        return fit(model, objective, take, held, *settings, criterion=criterion, earliest=earliest).result()

    def run(
        self,
        train: Callable[[], Weights],
        evaluate: Callable[[Path, list[Row], EvalOptions, Reporter], EvalReport] | None = None,
        others: Sequence[Source] = (),
    ) -> Result:
        """Train, save and evaluate, as far as an earlier run has not.

        `evaluate` takes the place of the stage's evaluation. `others` are further models on which the result depends.
        """

        def train_and_save() -> None:
            weights = train()
            self.model.save(self.folder.path, weights, **self.extra_config)

        def compare() -> EvalReport | None:
            if not (rows := self.held.distinct_rows()):
                return None
            settings = {name: value for name in _EVAL_OPTIONS if (value := vars(self.options).get(name)) is not None}
            against: Any = None if self.stage.scalar else self.source  # a Source, since a subset of layers has no name
            comparison = EvalOptions(against=against, **settings)
            return (evaluate or self.stage.evaluate)(self.folder.path, rows, comparison, self.reporter)

        models = [self.source, *others]
        return finish(self.folder, self.stage, self.options, self._hashes, models, train_and_save, compare)


def finish(
    folder: RunFolder,
    stage: Stage,
    options: TrainOptions,
    inputs: dict[str, Any],
    models: Sequence[Source],
    train_and_save: Callable[[], None],
    evaluate: Callable[[], EvalReport | None],
) -> Result:
    """Claim the folder and, unless its run is finished, train. Only the leader evaluates and reports."""

    def claim(stack: ExitStack) -> tuple[Path, Record]:
        check_is_report(folder.private / private.REPORT)
        stack.enter_context(folder.claimed(stage.name, options, inputs, models))
        if not _is_done(folder.record):
            private.claim_cache(private.make_private_folder(folder.out), folder.record["run_id"])
        return folder.path, folder.record

    check_tensorboard(options)
    if len(set(world.all_gather((*inputs["data"].values(), *inputs["eval_data"].values())))) > 1:
        raise UserError("The machines do not have the same data. Copy the first one's files to the others.")
    with ExitStack() as stack:
        folder.path, folder.record = world.from_leader(partial(claim, stack))
        if _is_done(folder.record):
            folder.reporter.say(f"{folder.out} is already finished.")
            return world.from_leader(partial(_result, folder))
        for source in models:
            announce_text_only(source, folder.reporter)
        train_and_save()
        return world.from_leader(partial(_conclude, folder, evaluate))


def _is_done(record: Record) -> bool:
    return record["finished"] and not record.get("evaluation_failed")


def _conclude(folder: RunFolder, evaluate: Callable[[], EvalReport | None]) -> Result:
    """Publish the saved model, evaluate it and write the reports. The run is finished even if evaluating fails."""
    folder.publish()
    verdict, failure = None, None
    try:
        verdict = evaluate()
    except Exception as error:
        failure = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        folder.reporter.say(
            f"The model is saved, but evaluating it failed: {failure}\nThe same command with --resume tries again."
        )
    record, metrics = folder.record | {"evaluation_failed": bool(failure)}, read_metrics(folder.out)
    quoting = {key: value for key, value in verdict.as_json().items() if key in QUOTING} if verdict else {}
    private.write_samples(folder.private, folder.record["run_id"], quoting)
    step_samples = read_log(folder.private / private.STEP_SAMPLES)
    write_report(folder.private / private.REPORT, verdict, record, metrics, step_samples)
    verdict = verdict and verdict.without_rows()
    write_report(folder.out / private.REPORT, verdict, record, metrics)
    folder.update(finished=True, evaluation_failed=bool(failure), verdict=verdict and verdict.as_json())
    return replace(_result(folder), evaluation_error=failure)  # the message is never stored: it may quote a row


def _result(folder: RunFolder) -> Result:
    record = folder.record
    samples = private.read_samples(folder.private, record["run_id"])
    verdict = record["verdict"] and EvalReport.from_json(record["verdict"] | (samples or {}))
    report = folder.private / private.REPORT
    if samples is None or not report.exists():  # the model was copied without its private folder
        report = folder.out / private.REPORT
    return Result(folder.out, verdict, record.get("stopped"), report)
