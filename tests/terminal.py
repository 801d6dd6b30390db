"""Does what a block of the manual says, in this process. What cannot run here is parsed."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from manual import ROOT
from serving import running

import tutelage
from tutelage.cli import main
from tutelage.cli.commands import app

SERVER = "http://127.0.0.1:8000"


class Terminal(ExitStack):
    """`addresses` maps those in the manual to the test's own. A server runs until the next one starts."""

    def __init__(self, addresses):
        super().__init__()
        self.addresses = addresses
        self._names = {"__name__": "__main__", "tutelage": tutelage, "questions": ["Where do I park?", "Is it free?"]}

    def serve(self, model, options, reporter):
        self.close()
        self.addresses[SERVER] = self.enter_context(running(model, **vars(options))).url

    def follow(self, language, text):
        """A block that starts with a file's name, as a comment, is saved as that file."""
        if named := re.match(r"# (\S+\.(?:py|toml))\n", text):
            Path(named[1]).write_text(text, "utf-8")
        elif language == "python":
            exec(self._local(text), self._names)
        elif language in ("sh", ""):
            for line in text.replace("\\\n", "").splitlines():
                if language or line.startswith("tutelage "):
                    self.run(*shlex.split(self._local(line), comments=True))
        else:
            assert language in ("text", "math", "json", "csv", "powershell"), f"Nothing runs this block:\n{text}"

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
                main(arguments)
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
            case ["cp", source, target]:
                shutil.copy(ROOT / source, target)
            case ["export", *settings]:
                os.environ.update(setting.split("=", 1) for setting in settings)
            case _:
                raise AssertionError(f"Nothing runs or parses this command: {shlex.join(words)}")
