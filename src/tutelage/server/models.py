"""The models in service. A promotion or a rollback in the workspace replaces the current one while it serves."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutelage.console import Reporter
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.feedback.default_workspace import default_workspace
from tutelage.feedback.promotions import Promotion, Promotions
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hub import locate
from tutelage.hardware import return_free_memory, trim_heap
from tutelage.options import ServeOptions

POLL_SECONDS = 0.25


class ServedModels:
    """A request keeps the model that it started with, so a replaced model lives until its last answer ends."""

    def __init__(self, model: str | Path, options: ServeOptions, reporter: Reporter) -> None:
        source, self._options, self._reporter = locate(model), options, reporter
        self.workspace = Workspace(options.workspace) if options.workspace else default_workspace(source, reporter)
        self._promotions = Promotions(self.workspace, reporter)
        self._seen = max((promotion.id for promotion in self._promotions.after(0)), default=0)
        self.rival: LLM | None = None
        if (name := self._promotions.in_place_of(source)) != source.name:
            self._reporter.say(f"{name} was promoted in place of {source.name}.")
        self.current = self._load(name)
        if options.compare:
            self.rival = self._load(options.compare, draft=None)
            self._with_unique_name(self.current)
        trim_heap()

    def all(self) -> list[LLM]:
        return [self.current, self.rival] if self.rival else [self.current]

    def named(self, name: str) -> LLM:
        """Any name but that of --compare's model reaches the current one, so a client's `model` can stay as it is."""
        return self.rival if self.rival and name == self.rival.name else self.current

    def __enter__(self) -> None:
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="promotions", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def _load(self, model: str, **changes: Any) -> LLM:
        llm = LLM(model, replace(self._options, **changes), self._reporter)
        llm.chat("Hi", max_tokens=1)  # compiles the kernels, or loads them, before anyone waits on it
        return llm

    def _with_unique_name(self, llm: LLM) -> LLM:
        if self.rival and self.rival.name == llm.name:
            llm.name += "-current"
        return llm

    def _watch(self) -> None:
        last_error = None
        while not self._closing.wait(POLL_SECONDS):
            try:
                for promotion in self._promotions.after(self._seen):
                    if promotion.old == self.current.source.name or self._promotions.replaces(
                        promotion, self.current.source
                    ):
                        self._carry_out(promotion)
                    self._seen = promotion.id
            except UserError as error:
                if last_error != (last_error := str(error)):
                    self._reporter.say(last_error)

    def _carry_out(self, promotion: Promotion) -> None:
        self._promotions.report(promotion, "loading")
        try:
            self.current = self._with_unique_name(self._load(self._promotions.target(promotion)))
        except Exception as error:
            self._reporter.say(f"Still serving {self.current.name}: {error}")
            self._promotions.report(promotion, "failed", str(error))
        else:
            self._reporter.say(f"Now serving {self.current.name}.")
            self._promotions.report(promotion, "switched")
        return_free_memory()
