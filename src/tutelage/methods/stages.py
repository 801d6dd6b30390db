"""Each training method as one object, from which its command, its Python function and its recipe table derive.

This module imports no torch, so that --help is quick. It therefore names code, and imports that on first use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tutelage.console import Reporter
from tutelage.options import (
    DistillOptions,
    GrpoOptions,
    PpoOptions,
    PreferenceOptions,
    PretrainOptions,
    SftOptions,
    TrainOptions,
)

if TYPE_CHECKING:
    from tutelage.data.rows import Kind
    from tutelage.evals.report import EvalReport
    from tutelage.methods.job import Result

Data = Sequence[str | Path]


@dataclass(frozen=True)
class Stage:
    name: str
    options: type[TrainOptions]
    summary: str
    data: str  # what --help says of its files
    kinds: "tuple[Kind, ...]"  # the rows that it takes
    evaluation: str  # "module:function" under evals/, for its held-out rows and for `tutelage eval`
    lr: float  # LoRA's peak rate. Full fine-tuning takes a tenth.
    max_epochs: int = 1
    rows_to_see: int = 2000  # a small set is repeated until about this many rows have been trained on
    budget: int | None = None  # RL's steps, for a run that is given no length
    temperature: Callable[[Any], float] = lambda _: 0.0  # from the options: the tuned model's default for sampling
    scalar: bool = False  # whether it makes a reward model
    adds_template: bool = False  # whether it can teach a base model to chat
    infers_thinking: bool = True  # whether the rows decide --thinking
    model_parallel: bool = False  # whether it can take --tp and --pp

    def epochs(self, rows: int) -> int:
        """The default number of passes over this many rows."""
        return max(1, min(self.max_epochs, round(self.rows_to_see / rows)))

    def train(self, data: Data, options: Any, reporter: Reporter) -> "Result":
        """The objective and its loop are the function of the stage's name, in the module of that name."""
        return resolve_name(f"tutelage.methods.{self.name}:{self.name}")(data, options, reporter)

    def evaluate(self, *arguments: Any) -> "EvalReport":
        """Takes the model, the rows, the `EvalOptions` and the reporter."""
        return resolve_name(f"tutelage.evals.{self.evaluation}")(*arguments)


_RANKINGS = "Files of chosen and rejected answers, or of ranked lists; or hf://owner/name."
_PROMPTS = "Files of prompts, with any other columns; or hf://owner/name."

PRETRAIN = Stage(
    "pretrain",
    PretrainOptions,
    summary="Train a new tokenizer and model on plain text, or go on training a model.",
    data="Text files, JSONL files, tables with a text column, folders of them, or hf://owner/name.",
    kinds=("text",),
    evaluation="answers:evaluate_answers",
    lr=3e-4,
    max_epochs=5,
    rows_to_see=8000,
    temperature=lambda _: 1.0,
    model_parallel=True,
)
SFT = Stage(
    "sft",
    SftOptions,
    summary="Fine-tune a model on example answers, and say how much better it got.",
    data="JSONL, JSON, CSV, TSV, Excel, Parquet or text files, or hf://owner/name for a data set on the Hub. "
    "With --teacher: PDF, Word, HTML or Markdown files, or folders of them.",
    kinds=("answer", "text"),
    evaluation="answers:evaluate_answers",
    lr=1e-3,
    max_epochs=5,
    adds_template=True,
    model_parallel=True,
)
REWARD = Stage(
    "reward",
    TrainOptions,
    summary="Train a reward model, which scores answers as people would rank them.",
    data=_RANKINGS,
    kinds=("ranking",),
    evaluation="reward_model:evaluate_reward_model",
    lr=5e-4,
    max_epochs=3,
    scalar=True,
    infers_thinking=False,
)
DPO = Stage(
    "dpo",
    PreferenceOptions,
    summary="Tune a model towards the answers that people chose.",
    data=_RANKINGS,
    kinds=("ranking",),
    evaluation="preferences:evaluate_preferences",
    lr=1e-4,
    max_epochs=3,
)
KTO = Stage(
    "kto",
    PreferenceOptions,
    summary="Tune a model on thumbs up and down.",
    data="Files of answers that are labelled good or bad; or hf://owner/name.",
    kinds=("thumb",),
    evaluation="preferences:evaluate_preferences",
    lr=1e-4,
    max_epochs=3,
)
PPO = Stage(
    "ppo",
    PpoOptions,
    summary="Tune a model to earn a reward, with a critic. It suits a reward model.",
    data=_PROMPTS,
    kinds=("prompt",),
    evaluation="rewards:evaluate_rewards",
    lr=3e-4,
    budget=60,
    temperature=lambda given: given.temperature,
)
GRPO = Stage(
    "grpo",
    GrpoOptions,
    summary="Tune a model to earn a reward, by comparing answers to each prompt. It suits a check.",
    data=_PROMPTS,
    kinds=("prompt",),
    evaluation="rewards:evaluate_rewards",
    lr=5e-4,
    budget=100,
    temperature=lambda given: given.temperature,
)
DISTILL = Stage(
    "distill",
    DistillOptions,
    summary="Train a small model to follow a larger one.",
    data="Files of conversations, of plain text, or of prompts for the teacher to answer; or hf://owner/name.",
    kinds=("answer", "text"),
    evaluation="answers:evaluate_answers",
    lr=1e-3,
    max_epochs=5,
    adds_template=True,
)

STAGES = {stage.name: stage for stage in (PRETRAIN, SFT, REWARD, DPO, KTO, PPO, GRPO, DISTILL)}
SUPERVISED = SFT, DPO, KTO  # the usual stage for each kind of row that has answers
