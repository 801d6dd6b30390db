"""Fine-tune a small language model on your own file, and serve it on the OpenAI API.

Each function takes its command's flags as keywords (see `tutelage.options`), and raises `UserError` for a mistake
that you can mend. Torch is imported only by the first call that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.console import Terminal
from tutelage.errors import UserError
from tutelage.methods import stages
from tutelage.options import (
    AnswerOptions,
    AuditOptions,
    CompareOptions,
    Device,
    EvalOptions,
    ExportFeedbackOptions,
    ExportOptions,
    GenerateOptions,
    ImproveOptions,
    InspectOptions,
    LoadOptions,
    PushOptions,
    QuantizeOptions,
    ServeOptions,
    ToolOptions,
    WorkspaceOptions,
)
from tutelage.threads import shorten_spinning

if TYPE_CHECKING:
    from tutelage.data.inspection import Inspection
    from tutelage.engine.llm import LLM
    from tutelage.evals.quantization_error import QuantizationReport
    from tutelage.evals.report import EvalReport
    from tutelage.feedback.promotions import Promotion
    from tutelage.methods.job import Result
    from tutelage.rl.reward_model import RewardModel
    from tutelage.workflows.audit import Audit
    from tutelage.workflows.compare import Comparison
    from tutelage.workflows.doctor import Diagnosis
    from tutelage.workflows.improve import Improvement

__all__ = [
    "UserError",
    "answer",
    "audit",
    "compare",
    "distill",
    "doctor",
    "dpo",
    "evaluate",
    "export",
    "export_feedback",
    "generate",
    "grpo",
    "improve",
    "inspect",
    "kto",
    "load",
    "load_reward",
    "ppo",
    "pretrain",
    "push",
    "quantize",
    "reward",
    "rollback",
    "run",
    "serve",
    "sft",
    "tool_schemas",
]

Data = str | Path | Sequence[str | Path]  # one file or several

shorten_spinning()


def inspect(data: Data, **options: Any) -> Inspection:
    """How the data would be read and encoded for training. Print the result."""
    from tutelage.workflows.inspect import inspect

    return inspect(_paths(data), InspectOptions.of(options), Terminal())


def audit(data: Data, **options: Any) -> Audit:
    """List the rows that are probably mislabelled, contradictory or repeated, in the file `out`."""
    from tutelage.workflows.audit import audit

    return audit(_paths(data), AuditOptions.of(options), Terminal())


def generate(data: Data, **options: Any) -> Path:
    """Have a `teacher` write rows to the file `out`: questions on documents, or new wordings of examples."""
    from tutelage.workflows.generate import generate

    return generate(_paths(data), GenerateOptions.of(options), Terminal())


def _training(stage: stages.Stage) -> Callable[..., Result]:
    def train(data: Data, **options: Any) -> Result:
        return stage.train(_paths(data), stage.options.of(options), Terminal())

    train.__name__, train.__qualname__, train.__doc__ = stage.name, stage.name, stage.summary
    return train


pretrain = _training(stages.PRETRAIN)
sft = _training(stages.SFT)
reward = _training(stages.REWARD)
dpo = _training(stages.DPO)
kto = _training(stages.KTO)
ppo = _training(stages.PPO)
grpo = _training(stages.GRPO)
distill = _training(stages.DISTILL)


def run(recipe: str | Path, *, out: str | Path | None = None, overwrite: bool = False) -> dict[str, Result]:
    """Run the stages of a TOML file that are not yet finished, and return each one's result by its name."""
    from tutelage.workflows.recipe import run

    return dict(run(Path(recipe), out, overwrite, Terminal()))


def evaluate(model: str | Path, data: Data, **options: Any) -> EvalReport:
    """How well a model does on the data, alone or `against` another model."""
    from tutelage.workflows.evaluate import evaluate

    return evaluate(model, _paths(data), EvalOptions.of(options), Terminal())


def compare(runs: Data, **options: Any) -> Comparison:
    """Runs side by side, by their own verdicts or on the same `data`. Print the result."""
    from tutelage.workflows.compare import compare

    return compare(_paths(runs), CompareOptions.of(options), Terminal())


def answer(model: str | Path, data: Data, **options: Any) -> Path:
    """Write the data to the file `out`, with the model's answer to each row."""
    from tutelage.workflows.answer import answer

    return answer(model, _paths(data), AnswerOptions.of(options), Terminal())


def quantize(model: str | Path, **options: Any) -> QuantizationReport:
    """Save a model in INT8 or INT4 in `out`, and measure how closely it follows the original."""
    from tutelage.workflows.quantize import quantize

    return quantize(model, QuantizeOptions.of(options), Terminal())


def export(model: str | Path, **options: Any) -> Path:
    """Write a model to the file `gguf`, with a Modelfile beside it."""
    from tutelage.workflows.export import export

    return export(model, ExportOptions.of(options), Terminal())


def push(folder: str | Path, repo: str, **options: Any) -> str:
    """Upload a model to the Hugging Face Hub with a model card, and return its address."""
    from tutelage.workflows.push import push

    return push(folder, repo, PushOptions.of(options), Terminal())


def load(model: str | Path, **options: Any) -> LLM:
    """A model to `chat` with."""
    from tutelage.engine.llm import LLM

    return LLM(model, LoadOptions.of(options), Terminal())


def load_reward(model: str | Path, device: Device = "auto") -> RewardModel:
    """A reward model to `score` answers with."""
    from tutelage.rl.reward_model import RewardModel

    return RewardModel.load(model, device)


def tool_schemas(tools: Any) -> list[dict[str, Any]]:
    """What a model is shown of `tools`, in OpenAI's shape: for the rows of `sft`, or a request to the server."""
    from tutelage.rl.toolbox import Toolbox

    return Toolbox(ToolOptions(tools=tools)).schemas


def serve(model: str | Path | Sequence[str | Path] = (), **options: Any) -> None:
    """Serve a model, or a list of them, on the OpenAI API until Ctrl-C."""
    from tutelage.server.launch import serve

    serve(_paths(model), ServeOptions.of(options), Terminal())


def export_feedback(**options: Any) -> Path:
    """Write a `workspace`'s feedback to the file `out`, as rows for a stage."""
    from tutelage.feedback.export import export

    return export(ExportFeedbackOptions.of(options), Terminal())


def improve(model: str | Path, **options: Any) -> Improvement:
    """Train on a `workspace`'s feedback, compare the result with the model, and `promote` it if it is better."""
    from tutelage.workflows.improve import improve

    return improve(model, ImproveOptions.of(options), Terminal())


def rollback(**options: Any) -> Promotion:
    """Undo a `workspace`'s last promotion."""
    from tutelage.feedback.promotions import Promotions
    from tutelage.feedback.workspace import Workspace

    return Promotions(Workspace(WorkspaceOptions.of(options).workspace), Terminal()).roll_back()


def doctor() -> Diagnosis:
    """Check each device of this machine against plain torch, and time it. Print the result."""
    from tutelage.workflows.doctor import doctor

    return doctor(Terminal())


def _paths(data: Data) -> Sequence[str | Path]:
    return [data] if isinstance(data, str | Path) else data
