"""The models in service. A promotion or a rollback in the workspace replaces the current one while it serves."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutelage.console import say
from tutelage.engine.assistant import Assistant
from tutelage.errors import UserError
from tutelage.feedback.switches import Switch, Switches
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hub import locate
from tutelage.hardware import return_free_memory, trim_heap
from tutelage.options import ServeOptions

POLL_SECONDS = 0.25


class Models:
    """A request keeps the model that it started with, so the old one lives until its last answer ends."""

    def __init__(self, model: str | Path, options: ServeOptions) -> None:
        source, self._options = locate(model), options
        self.workspace = Workspace(options.workspace or Path("workspaces", Path(source.name).name))
        self._switches = Switches(self.workspace)
        self._seen = max((switch.id for switch in self._switches.after(0)), default=0)
        self.rival: Assistant | None = None
        self.current = self._load(self._switches.in_place_of(source.name))
        if options.compare:
            self.rival = self._load(options.compare, draft=None)
            self._tell_apart(self.current)
        trim_heap()

    def all(self) -> list[Assistant]:
        return [self.current, self.rival] if self.rival else [self.current]

    def named(self, name: str) -> Assistant:
        """Any name but the rival's reaches the current model, so that a program need not be edited to use it."""
        return self.rival if self.rival and name == self.rival.name else self.current

    def __enter__(self) -> None:
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="promotions", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def _load(self, model: str, **changes: Any) -> Assistant:
        assistant = Assistant(model, replace(self._options, **changes))
        assistant.chat("Hi", max_tokens=1)  # compiles the kernels, or loads them, before anyone waits on it
        return assistant

    def _tell_apart(self, assistant: Assistant) -> Assistant:
        if self.rival and self.rival.name == assistant.name:
            assistant.name += "-current"
        return assistant

    def _watch(self) -> None:
        complaint = None
        while not self._closing.wait(POLL_SECONDS):
            try:
                for switch in self._switches.after(self._seen):
                    if switch.old == self.current.source.name:
                        self._switch(switch)
                    self._seen = switch.id
            except UserError as error:
                if complaint != (complaint := str(error)):
                    say(complaint)

    def _switch(self, switch: Switch) -> None:
        self._switches.report(switch, "loading")
        try:
            self.current = self._tell_apart(self._load(switch.new))
        except Exception as error:
            say(f"Still serving {self.current.name}: {error}")
            self._switches.report(switch, "failed", str(error))
        else:
            say(f"Now serving {self.current.name}.")
            self._switches.report(switch, "switched")
        return_free_memory()
