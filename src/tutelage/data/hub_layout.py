"""Which files of a Hub repository make each split of each subset: by its card, or by their usual names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from tutelage.data.files import suffix_of

Config = dict[str, Any]  # an entry of a card's `configs`

_DATA = {".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".arrow", ".zip", ".zst", ".tar", ".xml"}
_NOT_DATA = re.compile(r"(^|/)(\.|__|(config|dataset_infos?|dataset_dict)\.json$)")  # hidden files, and so `..` too
_CONVERTED = re.compile(r"(?P<subset>[^/]+)/(?P<partial>partial-)?(?P<split>[\w.]+)(-part\d+)?/\d{4,}\.parquet")
_SHARD = re.compile(r"data/(?P<split>[\w.]+)-\d{5}-of-\d{5}[^/]*")
_SPLIT_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


class RepoLayout:
    """The card's patterns are only ever matched against the repository's list of files, never against a disk."""

    def __init__(self, paths: Collection[str], card: dict[str, Any]) -> None:
        self._files = sorted((p for p in paths if suffix_of(p) in _DATA and not _NOT_DATA.search(p)), key=_natural_key)
        converted = [found for file in self._files if (found := _CONVERTED.fullmatch(file))]
        self._converted = converted if len(converted) == len(self._files) and "README.md" not in paths else []
        self.subsets: dict[str, Config] = {found["subset"]: {} for found in self._converted} or {
            str(config.get("config_name", "default")): config
            for config in _as_list(card.get("configs"))
            if isinstance(config, dict)
        }
        if not self.subsets and parquet_among(self._files):
            self.subsets = {"default": {}}

    @property
    def default(self) -> str:
        return next((name for name, config in self.subsets.items() if config.get("default")), "default")

    def splits(self, subset: str) -> dict[str, list[str]]:
        """Each split's files, in order and of any format."""
        if self._converted:
            return _grouped([found for found in self._converted if found["subset"] == subset])
        config = self.subsets[subset]
        folder = PurePosixPath(str(config.get("data_dir") or ""))
        if not (given := config.get("data_files")):
            inside = [
                str(path.relative_to(folder)) for f in self._files if folder in (path := PurePosixPath(f)).parents
            ]
            return {split: [str(folder / file) for file in files] for split, files in _by_name(inside).items()}
        patterns: dict[str, list[Any]] = defaultdict(list)
        for entry in (
            [{"split": s, "path": p} for s, p in given.items()] if isinstance(given, dict) else _as_list(given)
        ):
            split, globs = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else (None, entry)
            patterns[str(split or "train")] += [(folder / str(each)).parts for each in _as_list(globs)]
        return {
            split: list(dict.fromkeys(f for each in wanted for f in self._files if _matches(each, f.split("/"))))
            for split, wanted in patterns.items()
        }

    def is_partial(self, file: str) -> bool:
        """Whether the Hub stopped converting this file's split before its end."""
        return any(found["partial"] for found in self._converted if found.string == file)


def parquet_among(files: list[str]) -> list[str]:
    """The Parquet files, unless they are strays among those of another format."""
    formats = Counter(map(suffix_of, files))
    parquet = [file for file in files if file.lower().endswith(".parquet")]
    return parquet if len(parquet) >= max(formats.values(), default=0) else []


def _by_name(files: list[str]) -> dict[str, list[str]]:
    """The Hub's rules: `data/SPLIT-00000-of-00002`, else a word in a folder's name, else in a file's, else `train`."""
    if shards := [found for file in files if (found := _SHARD.fullmatch(file))]:
        return _grouped(shards)
    for rest in r"([-._ \d][^/]*)?/", r"[-._ \d][^/]*$":
        named = {
            split: own
            for split, words in _SPLIT_KEYWORDS.items()
            if (own := [file for file in files if re.search(rf"(^|[-._ \d/])({words}){rest}", file)])
        }
        if named:
            return named
    return {"train": files}


def _grouped(files: list[re.Match[str]]) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for found in files:
        splits[found["split"]].append(found.string)
    return dict(splits)


def _matches(pattern: tuple[str, ...], parts: list[str]) -> bool:
    """`*` stays within a folder, and `**` crosses any number of them."""
    reached = {0}  # how many of the parts the pattern so far can cover
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], piece)}):
            return False
    return len(parts) in reached


def _natural_key(path: str) -> str:
    """Puts part-2 before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
