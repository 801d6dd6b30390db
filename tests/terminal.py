"""Does what a block of the manual says, in this process, and checks the results. What cannot run here is parsed."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, redirect_stdout
from itertools import pairwise
from pathlib import Path

from manual import ROOT
from serving import running

import tutelage
from tutelage.cli import main
from tutelage.cli.commands import app

SERVER = "http://127.0.0.1:8000"
TRAINS = "pretrain", "sft", "reward", "dpo", "kto", "ppo", "grpo", "distill"
PRINTS = {
    "run": r"Saved in ",
    "demo": r"95% interval",
    "inspect": r"Usable: [1-9]",
    "eval": r"95% interval",
    "quantize": r"KL from the original: \d",
}


class Terminal(ExitStack):
    """`addresses` maps those in the manual to the test's own. A server runs until the next one starts."""

    def __init__(self, addresses):
        super().__init__()
        self.addresses = addresses
        self._printed = None  # what the last block printed, if no trained weights went into it
        self._names = {"__name__": "__main__", "tutelage": tutelage, "questions": ["Where do I park?", "Is it free?"]}

    def serve(self, model, options, reporter):
        self.close()
        self.addresses[SERVER] = self.enter_context(running(model, **vars(options))).url

    def follow(self, language, text):
        """A block that starts with a file's name, as a comment, is saved as that file."""
        printed, self._printed = self._printed, None
        lines = map(self._local, text.replace("\\\n", "").splitlines())  # lazily, since a line may start a server
        if named := re.match(r"# (\S+\.(?:py|toml))\n", text):
            Path(named[1]).write_text(text, "utf-8")
        elif language == "python":
            exec(self._local(text), self._names)
        elif language == "sh" or (not language and re.search(r"^(tutelage |make |--)", text, re.MULTILINE)):
            for line in lines:
                self.run(*shlex.split(line, comments=True))
        elif language == "powershell":
            for line in lines:
                _parse_for_windows(*line.split())
        elif language == "ini":  # a systemd unit
            [command] = re.findall(r"^ExecStart=\S+/tutelage (.*)", text, re.MULTILINE)
            app.parse_args(shlex.split(command), exit_on_error=False)
        elif language == "json":
            json.loads(text)
        elif language == "csv":
            assert len({len(row) for row in csv.reader(io.StringIO(text))}) == 1
        elif language == "text" and printed:
            assert [line for line in lines if line != "..." and line not in printed] == []
        else:  # a diagram, an equation, or what a real model wrote
            assert language in ("", "text", "math", "mermaid"), f"Nothing runs this block:\n{text}"

    def _local(self, text):
        for written, own in self.addresses.items():
            text = text.replace(written, own)
        return text

    def run(self, *words):
        print("$", shlex.join(words))  # which pytest shows if it fails
        match words:
            case [] | [".", ".venv/bin/activate"]:
                pass
            case ["tutelage" | ".venv/bin/tutelage", *arguments]:
                with redirect_stdout(output := io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)):
                    main(arguments)
                print(printed := output.buffer.getvalue().decode())
                _check_results(arguments, printed)
                self._printed = printed if arguments[0] == "inspect" else None
            case [flag, *_] if flag.startswith("--"):  # flags shown alone, which say how to read a file
                app.parse_args(["inspect", *words], exit_on_error=False)
            case ["make", *arguments]:
                make = ["make", "--dry-run", "--silent", *arguments]
                for line in subprocess.check_output(make, cwd=ROOT, text=True, env={"PATH": os.defpath}).splitlines():
                    if line.startswith(".venv/bin/tutelage"):
                        self.run(*shlex.split(line))
            case ["torchrun", *arguments]:
                from torch.distributed.run import parse_args

                launch = parse_args(arguments)
                assert (launch.module, launch.training_script) == (True, "tutelage")
                app.parse_args(launch.training_script_args, exit_on_error=False)
            case ["llama-server", "-m", file] | ["ollama", "create", _, "-f", file]:
                assert Path(file).is_file()
            case ["docker", "build" | "run", *_]:
                [command] = re.findall(r"^CMD (.*)", (ROOT / "Dockerfile").read_text("utf-8"), re.MULTILINE)
                app.parse_args(json.loads(command), exit_on_error=False)
            case ["cp", source, target]:
                shutil.copy(ROOT / source, target)
            case ["export", *settings]:
                os.environ.update(setting.split("=", 1) for setting in settings)
            case _:
                raise AssertionError(f"Nothing runs or parses this command: {shlex.join(words)}")


def _check_results(arguments, printed):
    """A command prints its result, and leaves each file that it was asked for."""
    command = arguments[0]
    if "--json" in arguments:
        assert [json.loads(line) for line in printed.splitlines()]
    elif command != "serve":
        assert re.search(r"(?i)usage" if "--help" in arguments else PRINTS.get(command, r"."), printed, re.DOTALL)
    for flag, value in pairwise(arguments):
        if flag == "--out" and command in (*TRAINS, "quantize"):
            assert json.loads(Path(value, "run.json").read_text("utf-8"))["finished"]
            assert list(Path(value).glob("model*.safetensors"))
            assert f"Saved in {Path(value)}" in printed
        elif flag in ("--gguf", "--report") or (flag == "--out" and command in ("answer", "feedback", "generate")):
            assert Path(value).stat().st_size


def _parse_for_windows(*words):
    match words:
        case [r".venv\Scripts\tutelage" | "tutelage", *arguments]:
            app.parse_args(arguments, exit_on_error=False)
        case [r".venv\Scripts\python", "-m", "pip", "install", "--constraint", constraints, "."]:
            assert (ROOT / constraints).is_file()
        case ["py", version, "-m", "venv", ".venv"]:
            assert f'requires-python = ">={version.removeprefix("-")}"' in (ROOT / "pyproject.toml").read_text("utf-8")
        case _:
            raise AssertionError(f"Nothing parses this command: {' '.join(words)}")
