"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tutelage.errors import UserError, hub_errors
from tutelage.formats.files import STAGING, read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DRAFT_NGRAMS = "draft_ngrams.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"
# Nothing else is ever fetched but safetensors weights: no pickle and no code.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    DRAFT_NGRAMS,
    "tokenizer.json",
    *_TOKENIZER_SETTINGS,
    ADAPTER_CONFIG,
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Source:
    """`folder` holds the small files. Weights are fetched on demand, so a refused model costs no download."""

    name: str  # on the Hub, or the folder's absolute path
    folder: Path
    revision: str | None = None  # the commit, for a model on the Hub
    layers: tuple[int, ...] | None = None  # if the model is made of only these
    base: "Source | None" = None  # if `folder` is a PEFT adapter, the model that it changes

    @property
    def lineage(self) -> list["Source"]:
        """Every folder that loading reads: this one and, for an adapter, its bases."""
        return [self, *(self.base.lineage if self.base else ())]

    def file(self, name: str) -> Path:
        """One of `SMALL_FILES`, which may not exist. An adapter takes config.json, and what it lacks, from its base."""
        own = self.folder / name
        # An adapter's tokenizer settings come as a set, so the base's template never overrides the adapter's.
        decided = own.is_file() or (name in _TOKENIZER_SETTINGS and (self.folder / "tokenizer_config.json").is_file())
        return self.base.file(name) if self.base and (name == "config.json" or not decided) else own

    @property
    def short_name(self) -> str:
        name = self.name if self.revision else Path(self.name).name
        return f"{len(self.layers)} layers of {name}" if self.layers else name

    def identity(self) -> str:
        """What changes when the weights do: the commit, or their hash. An adapter's covers its base too."""
        if self.base:
            return _hash([self.folder / ADAPTER_CONFIG, self.weights(ADAPTER_WEIGHTS)], self.base.identity())
        return self.revision or _hash_of_weights(self.folder)

    def stamp(self) -> str:
        """The weight files' sizes and times, which a rename keeps and a rewrite changes."""
        stats = [path.stat() for each in self.lineage for path in sorted(each.folder.glob("*.safetensors"))]
        return " ".join(f"{stat.st_size}:{stat.st_mtime_ns}" for stat in stats)

    def unchanged_since(self, commit: str) -> bool:
        """Whether an earlier commit in the cache has these same weights, as it does if only the card has changed."""
        if self.base or not self.revision:
            return False
        return _hash_of_weights(self.folder.parent / commit) == _hash_of_weights(self.folder)

    def weights(self, filename: str) -> Path:
        path = self.folder / filename
        if self.revision and not path.is_file():
            from huggingface_hub import errors, hf_hub_download

            with hub_errors(self.name, "model"), suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(self.name, filename, revision=self.revision)
        if not path.is_file():
            raise UserError(
                f"{self.name} lacks its safetensors weights. Pickled ones (.bin) can run code, so they are not loaded."
            )
        return path


Model = str | Path | Source


def locate(model: Model) -> Source:
    return model if isinstance(model, Source) else _locate(model, None, ())


def _locate(model: str | Path, revision: str | None, adapters: tuple[str, ...]) -> Source:
    """`adapters` names those whose base is being looked for. One may name its own folder, if that holds a model too."""
    name, folder = str(model), Path(model).expanduser()
    if folder.is_dir():
        staged = (folder / STAGING / "config.json").exists() and not (folder / "config.json").exists()
        source = Source(str(folder.resolve()), folder := folder / STAGING if staged else folder)  # mid-overwrite
    elif isinstance(model, Path) or folder.exists() or name.startswith((".", "/", "~")):
        raise UserError(f"{name} is not a folder. Give a model's folder, or its name on Hugging Face.")
    else:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with hub_errors(name, "model"), disable_progress_bars():
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES))
        source = Source(name, folder, folder.name)
    if source.name not in adapters and (adapter := read_json(folder / ADAPTER_CONFIG)):
        where = f"base_model_name_or_path in its {ADAPTER_CONFIG}"
        if not (base := adapter.get("base_model_name_or_path")):
            raise UserError(f"{name} is an adapter that names no base model. Set {where}.")
        try:
            return replace(source, base=_locate(base, adapter.get("revision"), (*adapters, source.name)))
        except UserError as error:
            raise UserError(f"{name} is an adapter whose base is missing. Check {where}.\n{error}") from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} holds no model: it has no config.json. If its training was stopped, add --resume.")
    return source


def cached_file(model: str, revision: str, name: str) -> Path:
    """A file of a model that run.json names, without a download. It may not exist."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a folder's path is not a valid name on the Hub
        if isinstance(found := try_to_load_from_cache(model, name, revision=revision), str):
            return Path(found)
    return Path(model, name)


def _hash_of_weights(folder: Path) -> str:
    return _hash(sorted(folder.glob("model*.safetensors")))


def _hash(paths: list[Path], prefix: str = "") -> str:
    digest = hashlib.sha256(prefix.encode())
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
