"""The models in service. A promotion or a rollback in the workspace replaces one while it serves."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tutelage.console import Reporter
from tutelage.documents.prompt import open_index
from tutelage.engine.llm import LLM
from tutelage.engine.sharing import load_together
from tutelage.errors import UserError
from tutelage.feedback.default_workspace import default_workspace
from tutelage.feedback.promotions import Promotion, Promotions
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hub import Source, locate
from tutelage.hardware import return_free_memory, trim_heap
from tutelage.options import ServeOptions
from tutelage.server.errors import ApiError
from tutelage.server.jobs.folder import JobFolder, job_catalog
from tutelage.server.tuned import PREFIX, TunedModels

POLL_SECONDS = 0.25
WORKSPACE_WITHOUT_MODEL = "workspaces/_server"


@dataclass
class _Slot:
    """A model on the command line, or the one that was promoted in its place."""

    llm: LLM
    aliases: set[str]  # the name as it was typed, and those from before promotions


class ServedModels:
    """A request keeps the model that it started with, so a replaced model lives until its last answer ends.

    A server that was started with no model serves the one that was promoted last, if there is one.
    """

    def __init__(self, models: Sequence[str | Path], options: ServeOptions, reporter: Reporter) -> None:
        if options.compare and not models:
            raise UserError("--compare is a second model. Name the first one too.")
        sources, self._options, self._reporter = list(map(locate, models)), options, reporter
        names = _distinct_names(sources)
        self.documents = open_index(options.documents, sources, reporter)
        if options.workspace or not sources:
            self.workspace = Workspace(options.workspace or WORKSPACE_WITHOUT_MODEL)
        else:
            self.workspace = default_workspace(sources[0], reporter)
        self._promotions = Promotions(self.workspace, reporter)
        self._seen = max((promotion.id for promotion in self._promotions.after(0)), default=0)
        self.tuned, jobs = TunedModels(partial(self._load, draft=None)), job_catalog(self.workspace.folder)
        for job in jobs.all():
            if name := job["fine_tuned_model"]:
                self.tuned.add(name, JobFolder(jobs.folder_of(job)).out, job["internal"]["base"])
        llms = load_together(list(map(self._in_place_of, sources)), options, reporter)
        self._slots = list(map(_slot, map(_warmed_up, llms), map(str, models), sources, names))
        self.rival = self._load(options.compare, draft=None) if options.compare else None
        for slot in self._slots:
            self._fill(slot, slot.llm)
        self._started_empty = not sources
        if self._started_empty:
            self._serve_last_promoted()
        trim_heap()

    @property
    def current(self) -> LLM:
        """The model for a request that names none."""
        return self.named("")

    @property
    def first_name(self) -> str:
        return next(iter(self.names()), "")

    @property
    def folder(self) -> Path:
        """The first model's folder, or with no model the workspace."""
        return self._slots[0].llm.source.folder.resolve() if self._slots else self.workspace.folder

    def all(self) -> list[LLM]:
        """Those of the command line: the first, then the one that it is compared with, then the others."""
        served = [slot.llm for slot in self._slots]
        return [*served[:1], *filter(None, [self.rival]), *served[1:]]

    def names(self) -> list[str]:
        """With those of the jobs' models, newest first."""
        return list(dict.fromkeys([*(llm.name for llm in self.all()), *reversed([*self.tuned.folders])]))

    def to_replace(self, name: str) -> LLM | None:
        """The model whose place a job's model would take: the one of this name, or else the first."""
        served = [slot.llm for slot in self._slots]
        return found if (found := self._find(name)) in served else next(iter(served), None)

    def location(self, name: str) -> str | None:
        """The folder, or the name on the Hub, of the model that has exactly this name."""
        if llm := self._find(name):
            return llm.source.name
        return self.tuned.location(name)

    def named(self, name: str) -> LLM:
        """A server that was started with one model answers to any name, so that a client's `model` can stay as it is.

        It may have to load a job's model, so it is not for the event loop.
        """
        if llm := self._find(name or self.first_name) or self.tuned.get(name or self.first_name):
            return llm
        if len(self.all()) == 1 and not name.startswith(PREFIX):
            return self._slots[0].llm
        others = f"It has {', '.join(self.names())}." if self.names() else "It has none yet."
        raise ApiError(404, f"This server has no model {name!r}. {others}", "model", "model_not_found")

    def __enter__(self) -> None:
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="promotions", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def _find(self, name: str) -> LLM | None:
        location = self.tuned.location(name)  # a job's model, or its base, may be loaded already
        found = [llm for llm in self.all() if llm.name == name or llm.source.name == location]
        return next(iter(found or [slot.llm for slot in self._slots if name in slot.aliases]), None)

    def _load(self, model: str, **changes: Any) -> LLM:
        return _warmed_up(LLM(model, replace(self._options, **changes), self._reporter))

    def _in_place_of(self, source: Source) -> Source:
        if (successor := self._promotions.in_place_of(source)) == source.name:
            return source
        self._reporter.say(f"{successor} was promoted in place of {source.name}.")
        return locate(successor)

    def _fill(self, slot: _Slot, llm: LLM) -> None:
        """Put a model in service, under a name that no other has."""
        if name := self.tuned.name_of(llm.source.name):  # no alias: a job's name always means that job's weights
            llm.name, slot.llm = name, llm
            self.tuned.unload(name)
            return
        while llm.name in (other.name for other in self.all() if other is not slot.llm):
            llm.name += "-current"
        slot.aliases.add(llm.name)
        slot.llm = llm

    def _serve_last_promoted(self) -> None:
        standing = self._promotions.standing()[-1:]
        slots = [_Slot(self._load(self._promotions.target(promotion)), set()) for promotion in standing]
        for slot in slots:
            self._fill(slot, slot.llm)
        self._slots = slots

    def _replace(self, slot: _Slot, promotion: Promotion) -> None:
        self._fill(slot, self._load(self._promotions.target(promotion)))

    def _watch(self) -> None:
        last_error = None
        while not self._closing.wait(POLL_SECONDS):
            try:
                for promotion in self._promotions.after(self._seen):
                    self._carry_out(promotion)
                    self._seen = promotion.id
            except UserError as error:
                if last_error != (last_error := str(error)):
                    self._reporter.say(last_error)

    def _carry_out(self, promotion: Promotion) -> None:
        if self._started_empty:
            self._switch(promotion, self._serve_last_promoted)
            return
        for slot in self._slots:
            if promotion.old == slot.llm.source.name or self._promotions.replaces(promotion, slot.llm.source):
                self._switch(promotion, partial(self._replace, slot, promotion))

    def _switch(self, promotion: Promotion, change: Callable[[], None]) -> None:
        def served() -> str:
            return ", ".join(slot.llm.name for slot in self._slots) or "only the jobs' models"

        self._promotions.report(promotion, "loading")
        try:
            change()
        except Exception as error:
            self._reporter.say(f"Still serving {served()}: {error}")
            self._promotions.report(promotion, "failed", str(error))
        else:
            self._reporter.say(f"Now serving {served()}.")
            self._promotions.report(promotion, "switched")
        return_free_memory()


def _warmed_up(llm: LLM) -> LLM:
    llm.chat("Hi", max_tokens=1)  # compiles the kernels, or loads them, before anyone waits on it
    return llm


def _slot(llm: LLM, typed: str, source: Source, name: str) -> _Slot:
    if llm.source == source:  # a promoted model keeps its own name
        llm.name = name
    return _Slot(llm, {typed, name})


def _distinct_names(sources: list[Source]) -> list[str]:
    """Folders of one name are told apart by their parents', as hr/sft and shop/sft."""
    namesakes = Counter(source.short_name for source in sources)
    names = [s.short_name if namesakes[s.short_name] == 1 else "/".join(Path(s.name).parts[-2:]) for s in sources]
    for name, times in Counter(names).items():
        if times > 1:
            raise UserError(f"Two of the models would be named {name}. Leave one out, or rename its folder.")
    return names
