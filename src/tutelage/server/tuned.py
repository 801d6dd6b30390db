"""The models that fine-tuning jobs have made. There may be many, so each is loaded when it is asked for."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from tutelage.engine.llm import LLM
from tutelage.hardware import return_free_memory

PREFIX = "ft:"  # of every such model's name
BEFORE = ":before"  # after such a name, it stands for the model that the job started from
MAX_LOADED = 4  # the least recently used one makes way


class TunedModels:
    def __init__(self, load: Callable[[str], LLM]) -> None:
        self.folders: dict[str, Path] = {}  # by name, oldest first
        self._bases: dict[str, str] = {}  # folders or names on the Hub, by the names that end in BEFORE
        self._load, self._loaded = load, OrderedDict[str, LLM]()
        self._lock, self._loading = threading.Lock(), threading.Lock()  # loading one model must not hold up the others

    def add(self, name: str, folder: Path, base: str) -> None:
        self.folders[name], self._bases[name + BEFORE] = folder, base

    def location(self, name: str) -> str | None:
        return str(self.folders.get(name) or self._bases.get(name, "")) or None

    def name_of(self, location: str) -> str | None:
        return next((name for name, folder in [*self.folders.items()] if str(folder) == location), None)

    def loaded(self) -> list[LLM]:
        with self._lock:
            return list(self._loaded.values())

    def get(self, name: str) -> LLM | None:
        if not (location := self.location(name)):
            return None
        if llm := self._cached(name):
            return llm
        with self._loading:
            if not (llm := self._cached(name)):
                llm = self._load(location)
                llm.name = name
                with self._lock:
                    self._loaded[name] = llm
                    if len(self._loaded) > MAX_LOADED:
                        self._loaded.popitem(last=False)
                return_free_memory()
            return llm

    def remove(self, name: str) -> None:
        self.folders.pop(name, None)
        self._bases.pop(name + BEFORE, None)
        self.unload(name, name + BEFORE)

    def unload(self, *names: str) -> None:
        with self._loading, self._lock:
            for name in names:
                self._loaded.pop(name, None)
        return_free_memory()

    def _cached(self, name: str) -> LLM | None:
        with self._lock:
            if name in self._loaded:
                self._loaded.move_to_end(name)
            return self._loaded.get(name)
