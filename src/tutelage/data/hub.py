"""A data set on the Hugging Face Hub, by name: `hf://owner/name@revision/subset:split[:rows]`."""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from urllib.parse import unquote

from tutelage.console import Reporter, count
from tutelage.data.hub_layout import RepoLayout, parquet_among
from tutelage.data.names import format_names
from tutelage.data.parquet_files import parquet_records, parquet_size
from tutelage.data.records import Source
from tutelage.errors import UserError, hub_errors

CONVERSION = "refs/convert/parquet"  # the branch on which the Hub keeps a Parquet copy of a public set

# `Path` collapses hf:// to hf:/, and on Windows turns slashes into backslashes.
_NAME = re.compile(
    r"hf:/+(?:datasets/)?([^/@:\[]+/[^/@:\[]+)(?:@([^/:\[]+))?(?:/([^:\[]+?))?/?(?::([^:\[]+))?(?:\[:([1-9]\d*)\])?"
)


@dataclass(frozen=True)
class Name:
    repo: str
    revision: str | None = None
    subset: str | None = None
    split: str | None = None
    rows: int | None = None  # if only the first are wanted

    def __str__(self) -> str:
        parts = ("@{}", self.revision), ("/{}", self.subset), (":{}", self.split), ("[:{}]", self.rows)
        return f"hf://{self.repo}" + "".join(form.format(value) for form, value in parts if value)


@dataclass(frozen=True)
class Split:
    """The files of a split, in the Hub's cache."""

    name: str  # for the user
    pinned: str  # the name with its commit, subset and split, which always gives these rows
    files: list[Path]
    rows: int | None
    size: int  # the bytes of those rows, unpacked

    def digest(self) -> str:
        """Hashes the files and not the commit, so that a run can resume after an unrelated commit."""
        digest = hashlib.sha256(str(self.rows).encode())
        for path in self.files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def parts(self, length: int | None = None) -> Iterator[Source]:
        """The records, `length` at a time or else all at once. Their numbers run on from one file to the next."""
        records = chain.from_iterable(parquet_records(str(file), file) for file in self.files)
        numbered = enumerate(islice(records, self.rows), 1)
        while True:
            source = Source(self.name, f"Parquet in {count(len(self.files), 'file')}")
            for number, record in islice(numbered, length):
                source.add(f"row {number}", record)
            yield source
            if len(source.records) != length:
                return


@dataclass(frozen=True)
class _Listing:
    folder: Path  # in the cache, named after the commit
    sizes: dict[str, int]
    layout: RepoLayout


def on_hub(path: object) -> bool:
    return str(path).startswith(("hf:/", "hf:\\"))


def exists(path: Path) -> bool:
    """A set that is missing from the Hub raises a `UserError` with the reason. No rows are downloaded."""
    return bool(_find(_parse(path))) if on_hub(path) else path.exists()


def fetch(path: str | Path, reporter: Reporter, *, in_memory: bool) -> Split:
    """Download the files that the name needs and the cache lacks. `in_memory` says that all its rows will be held."""
    from huggingface_hub import hf_hub_download

    name, listing, wanted = _find(_parse(path))
    shown = str(replace(name, subset=None if name.subset == "default" else name.subset))
    if listing.layout.is_partial(wanted[0]):
        reporter.say(f"{shown} is too large for the Hub to convert whole, so only its first part can be read.")
    if not name.rows:
        _check_room(shown, listing, wanted, in_memory, reporter)
    commit, files, rows, size = listing.folder.name, [], 0, 0
    for file in wanted:
        with hub_errors(f"hf://{name.repo}", "data set"):
            files.append(Path(hf_hub_download(name.repo, file, repo_type="dataset", revision=commit)))
        held, unpacked = parquet_size(str(files[-1]), files[-1])
        taken = min(held, name.rows - rows) if name.rows else held
        rows, size = rows + taken, size + unpacked * taken // max(held, 1)
        if rows == name.rows:
            break
    return Split(shown, str(replace(name, revision=commit)), files, name.rows, size)


def _parse(path: str | Path) -> Name:
    if not (found := _NAME.fullmatch(str(path).replace("\\", "/"))):
        raise UserError(
            f"{re.sub('^hf:/+', 'hf://', str(path))} does not name a data set. "
            "Write hf://owner/name, or in full hf://owner/name/subset:split[:1000]."
        )
    repo, revision, subset, split, rows = found.groups()
    return Name(repo, revision, subset, split, int(rows) if rows else None)


def _find(name: Name) -> tuple[Name, _Listing, list[str]]:
    """The name with its subset and split decided, and their files: the repository's own, or else the conversion's."""
    for revision in [unquote(name.revision)] if name.revision else ["main", CONVERSION]:
        if not (listing := _list(name.repo, revision)):
            if name.revision:
                raise UserError(f"hf://{name.repo} has no revision {revision}. Name a branch, a tag or a whole commit.")
        elif (layout := listing.layout).subsets:
            subset = _choose(name, "subset", layout.subsets, layout.default)
            name, splits = replace(name, subset=subset), layout.splits(subset)
            if any(map(parquet_among, splits.values())):
                name = replace(name, split=(split := _choose(name, "split", splits, "train")))
                if files := parquet_among(splits[split]):
                    return name, listing, files
    if name.revision:
        raise UserError(f"{name} has no Parquet files. Leave out the revision to read the Hub's conversion.")
    raise UserError(
        f"{name} has no Parquet files, and the Hub has not converted it.\n"
        f"Download its files with `hf download {name.repo} --repo-type dataset`, and name those."
    )


def _list(repo: str, revision: str) -> _Listing | None:
    """None if there is no such revision. The library caches the list of files with the card, so this works offline."""
    from huggingface_hub import errors, get_cached_repo_tree, metadata_load, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    small = ["README.md", ".gitattributes"]  # a repository with no card has the second
    with hub_errors(f"hf://{repo}", "data set"), disable_progress_bars():
        try:
            folder = Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=small))
        except errors.RevisionNotFoundError:
            return None
        sizes = {file.path: file.size for file in get_cached_repo_tree(repo, repo_type="dataset", revision=folder.name)}
    try:
        card = metadata_load(folder / "README.md") if "README.md" in sizes else None
    except Exception:  # the library lets its YAML parser's errors through
        raise UserError(f"hf://{repo}: its card is not valid YAML. Download its files, and name those.") from None
    return _Listing(folder, sizes, RepoLayout(sizes, card or {}))


def _choose(name: Name, part: str, choices: Collection[str], default: str) -> str:
    first, given = next(iter(choices)), getattr(name, part)
    if (choice := given or (default if len(choices) > 1 else first)) in choices:
        return choice
    whole = Name(name.repo, name.revision, name.subset if part == "split" and name.subset != "default" else None)
    example = replace(whole, subset=first, split=name.split) if part == "subset" else replace(whole, split=first)
    raise UserError(
        f"{whole} has no {f'{part} {given}' if given else f'default {part}'}. Name one, as in {example}\n"
        f"The {part}s are: {format_names(choices, most=60)}"
    )


def _check_room(shown: str, listing: _Listing, files: list[str], in_memory: bool, reporter: Reporter) -> None:
    import psutil

    total = sum(listing.sizes[file] for file in files)
    missing = sum(listing.sizes[file] for file in files if not (listing.folder / file).exists())
    advice = f"To take only its first rows, name it '{shown}[:10000]'."
    if in_memory and total > psutil.virtual_memory().total:
        raise UserError(f"{shown} is {total / 1e9:,.1f} GB, and does not fit in memory. {advice}")
    if missing and missing > shutil.disk_usage(listing.folder.parents[1]).free:
        raise UserError(f"{shown} needs {missing / 1e9:,.1f} GB, and the disk of HF_HOME has less. {advice}")
    if missing > 1e8:
        reporter.say(f"Downloading {missing / 1e9:,.1f} GB of {shown}. {advice}")
