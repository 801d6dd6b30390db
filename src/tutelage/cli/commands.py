"""The commands: each passes its flags to the Python function of the same purpose, and prints the result."""

import gc
import importlib
import shlex
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

import tutelage
from tutelage.cli.sections import Sections
from tutelage.console import Terminal, is_heard, printable, printable_json
from tutelage.errors import UserError
from tutelage.methods.stages import STAGES, Stage
from tutelage.options import (
    AnswerOptions,
    AuditOptions,
    CompareOptions,
    DocumentOptions,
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

if TYPE_CHECKING:
    from tutelage.methods.job import Result


def _shown_default(value: object) -> str | None:
    """A switch that is off, or a setting that is empty, has none to show."""
    return None if value is False or value in (None, (), "") else str(value)


app = App(
    name="tutelage",
    help="Fine-tune a small language model on your own file, and serve it on the OpenAI API.",
    default_parameter=Parameter(negative=(), show_default=_shown_default),
    help_format="plaintext",
    help_formatter=Sections(),
)
app.register_install_completion_command(help="Set up Tab completion in bash, zsh, fish or PowerShell.")
FLAGS = Parameter(name="*")  # a dataclass's fields are the flags


def _preload(module: str) -> None:
    """Imports make many objects and no garbage, and the collector would spend half a second walking them."""
    if "torch" not in sys.modules:
        gc.disable()
        for name in "torch", module:  # torch first, as it inspects every module that is already there
            importlib.import_module(name)
        gc.freeze()
        gc.set_threshold(20_000)  # more of them follow, as the model loads
        gc.enable()


def _print(result: object) -> None:
    if is_heard():
        print(printable(str(result)), flush=True)


def _print_results(results: Iterable["Result"]) -> None:
    """If an evaluation has failed, the run has said why, and the exit status is 1."""
    failed = False
    for result in results:
        if result.verdict:
            _print(f"{result.verdict.in_detail()}\n")
        _print(f"Saved in {result.out}. The report is {result.report}.")
        failed |= bool(result.evaluation_error)
    if failed:
        sys.exit(1)


def _print_json(value: Any) -> None:
    """JSON is UTF-8, whatever the console's encoding."""
    sys.stdout.buffer.write(printable_json(value).encode() + b"\n")


@app.command(sort_key=0)
def demo(*, no_serve: bool = False, out: Path = Path("runs/demo"), port: int = 8000) -> None:
    """Tune a small model on a bundled support-desk set, show before and after, and serve it.

    Args:
        no_serve: Stop before serving.
        out: The folder for the tuned model. An earlier run there is reused.
        port: The port to serve on.
    """
    from tutelage.cli.demo import tune

    _print(tune(out))
    if not no_serve:
        tutelage.serve(out, port=port)


@app.command(sort_key=1)
def inspect(*data: Path, options: Annotated[InspectOptions, FLAGS] = InspectOptions(), json: bool = False) -> None:
    """Show how data files are understood, which tokens are trained, and each unusable row.

    Args:
        data: JSONL, JSON, CSV, TSV, Excel, Parquet or text files, or hf://owner/name for a data set on the Hub.
        json: Print each row as a line of JSON. This needs no model.
    """
    if json:
        from tutelage.data.account import list_unusable
        from tutelage.data.reader import read

        dataset = read(data, reporter=(reporter := Terminal()), **options.reading)
        reporter.say("\n".join(dataset.understood + list_unusable(dataset.unusable)))
        for row in dataset.rows:
            _print_json(row.as_json())
    else:
        _print(tutelage.inspect(data, **asdict(options)))


@app.command(sort_key=1.5)
def audit(*data: Path, options: Annotated[AuditOptions, FLAGS]) -> None:
    """List the rows that are probably mislabelled, contradictory or repeated.

    Args:
        data: Files of training rows, or hf://owner/name.
    """
    _print(tutelage.audit(data, **asdict(options)))


@app.command(sort_key=1.7)
def generate(*data: Path, options: Annotated[GenerateOptions, FLAGS]) -> None:
    """Have a model write rows. If it is stopped, the same command goes on where it was.

    Args:
        data: Documents or folders, to get questions and answers on them; or files of examples, to get new wordings.
    """
    _print(f"Saved in {tutelage.generate(data, **asdict(options))}.")


def _add_training_command(stage: Stage, position: int) -> None:
    def command(*data: Path, options: Annotated[stage.options, FLAGS]) -> None:  # type: ignore[name-defined]
        _print_results([getattr(tutelage, stage.name)(data, **asdict(options))])

    command.__doc__ = f"{stage.summary}\n\nArgs:\n    data: {stage.data}\n"
    app.command(command, name=stage.name, sort_key=2 + position / len(STAGES))


for position, stage in enumerate(STAGES.values()):
    _add_training_command(stage, position)


@app.command(sort_key=3)
def run(recipe: Path, /, *, out: Path | None = None, overwrite: bool = False) -> None:
    """Run the stages of a recipe in order, skipping those that are finished.

    Args:
        recipe: A TOML file with a table for each stage.
        out: The folder for the stages' folders. Default: the recipe's own, or runs/ and its name.
        overwrite: Train a stage again if its data, models or options have changed.
    """
    from tutelage.workflows.recipe import run

    _print_results(result for _, result in run(recipe, out, overwrite, Terminal()))


@app.command(name="eval", sort_key=4)
def evaluate(
    model: str, /, *data: Path, options: Annotated[EvalOptions, FLAGS] = EvalOptions(), json: bool = False
) -> None:
    """Measure a model on data, alone or against another model.

    Args:
        model: A Hugging Face name or a folder.
        data: Files of rows that the model was not trained on; or hf://owner/name.
        json: Print the result as JSON.
    """
    result = tutelage.evaluate(model, data, **asdict(options))
    _print_json(result.as_json()) if json else _print(result.in_detail())


@app.command(sort_key=4.5)
def compare(*runs: str, options: Annotated[CompareOptions, FLAGS] = CompareOptions(), json: bool = False) -> None:
    """Set runs side by side: the options that differ, and how well each did.

    Args:
        runs: The runs' folders. With --data, any models.
        json: Print the result as JSON.
    """
    result = tutelage.compare(runs, **asdict(options))
    _print_json(result.as_json()) if json else _print(result)


@app.command(sort_key=5)
def answer(model: str, /, *data: Path, options: Annotated[AnswerOptions, FLAGS]) -> None:
    """Answer every row of a file. If it is stopped, the same command goes on where it was.

    Args:
        model: A Hugging Face name or a folder.
        data: Files of prompts, with any other columns; or hf://owner/name.
    """
    _print(f"Saved in {tutelage.answer(model, data, **asdict(options))}.")


@app.command(sort_key=6)
def quantize(model: str, /, *, options: Annotated[QuantizeOptions, FLAGS]) -> None:
    """Save a model in 8 or 4 bits, and say what that costs.

    Args:
        model: A Hugging Face name or a folder.
    """
    _print(f"{tutelage.quantize(model, **asdict(options))}\n\nSaved in {options.out}.")


@app.command(sort_key=7)
def export(model: str, /, *, options: Annotated[ExportOptions, FLAGS]) -> None:
    """Write a model as a GGUF file, for llama.cpp and Ollama.

    Args:
        model: A Hugging Face name or a folder.
    """
    path = tutelage.export(model, **asdict(options))
    modelfile = shlex.quote(path.with_suffix(".Modelfile").as_posix())  # backslashes would need quotes that cmd lacks
    _print(f"Saved in {path}. For Ollama: ollama create NAME -f {modelfile}")


@app.command(sort_key=7.5)
def push(folder: Path, repo: str, /, *, options: Annotated[PushOptions, FLAGS] = PushOptions()) -> None:
    """Upload a model to the Hugging Face Hub with a model card, privately unless you say otherwise.

    Args:
        folder: The model's folder. Its ratings, checkpoints and reports are not uploaded.
        repo: Its name on the Hub, such as owner/model.
    """
    _print(f"Uploaded to {tutelage.push(folder, repo, **asdict(options))}")


@app.command(sort_key=8)
def chat(
    model: str,
    prompt: str | None = None,
    /,
    *,
    system: str | None = None,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    seed: int | None = None,
    tool_options: Annotated[ToolOptions, FLAGS] = ToolOptions(),
    options: Annotated[LoadOptions, FLAGS] = LoadOptions(),
    reading: Annotated[DocumentOptions, FLAGS] = DocumentOptions(),
) -> None:
    """Talk to a model in the terminal.

    Args:
        model: A Hugging Face name or a folder.
        prompt: Answer this and stop.
        system: A system prompt, in place of the model's own.
        temperature: 0 takes the likeliest token each time; 1 samples as the model believes.
        max_tokens: The most tokens in an answer. Default: 1,024 and 2,048 to think, if the context has room.
        seed: Makes sampled answers repeatable.
    """
    if tool_options.tools and reading.documents:
        raise UserError("Give --tools or --documents, not both.")
    _preload("tutelage.engine.llm")
    from tutelage.cli.terminal import converse
    from tutelage.documents.prompt import open_index

    llm = tutelage.load(model, **asdict(options))
    documents = open_index(reading.documents, [llm.source], llm.reporter)
    converse(llm, prompt, system, max_tokens, tool_options, documents, temperature=temperature, seed=seed)


@app.command(sort_key=9)
def serve(*models: str, options: Annotated[ServeOptions, FLAGS] = ServeOptions()) -> None:
    """Serve models on the OpenAI API, with a page on which to chat, rate answers and train.

    Args:
        models: Hugging Face names or folders. With none, it serves what its fine-tuning jobs make.
    """
    _preload("tutelage.server.launch")
    tutelage.serve(models, **asdict(options))


feedback = App(name="feedback", help="Work with the ratings that `tutelage serve` has collected.", sort_key=10)
app.command(feedback)


@feedback.command(name="export")
def export_feedback(*, options: Annotated[ExportFeedbackOptions, FLAGS]) -> None:
    """Write the feedback as a file that the training stages, and TRL, read."""
    _print(f"Saved in {tutelage.export_feedback(**asdict(options))}.")


@app.command(sort_key=11)
def improve(model: str, /, *, options: Annotated[ImproveOptions, FLAGS]) -> None:
    """Train on people's feedback, and say whether the result is better than the model in service.

    Args:
        model: The model that was served: a Hugging Face name or a folder.
    """
    result = tutelage.improve(model, **asdict(options))
    _print(result.verdict)
    if result.out:
        _print(f"\nSaved in {result.out}. The report is {result.report}.")
    if result.switch or options.promote:
        _print(result.switch or "It was not promoted.")
    elif result.verdict.outcome == "better":
        _print("To serve it, run the same command with --resume --promote.")
    if result.evaluation_error:
        sys.exit(1)


@app.command(sort_key=12)
def rollback(*, options: Annotated[WorkspaceOptions, FLAGS]) -> None:
    """Switch the server back to the model that the last promotion replaced."""
    _print(tutelage.rollback(**asdict(options)))


@app.command(sort_key=13)
def doctor() -> None:
    """Check this machine's kernels and devices, and print their speeds, ready for a bug report."""
    _print(diagnosis := tutelage.doctor())
    if not diagnosis.passed:
        sys.exit(1)
