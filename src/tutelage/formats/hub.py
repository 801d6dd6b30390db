"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tutelage.errors import UserError, hub_errors

# Nothing else is ever fetched but safetensors weights: no pickle and no code.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Source:
    """`folder` holds the small files. The weights come only when asked for, so a model we refuse costs no download."""

    name: str  # on the Hub, or the folder's absolute path
    folder: Path
    revision: str | None = None  # the commit, for a model on the Hub
    layers: tuple[int, ...] | None = None  # if the model is made of only these

    @property
    def short_name(self) -> str:
        name = self.name if self.revision else Path(self.name).name
        return f"{len(self.layers)} layers of {name}" if self.layers else name

    def identity(self) -> str:
        """What changes when the weights do: the commit, or their hash."""
        return self.revision or _hash_of_weights(self.folder)

    def unchanged_since(self, commit: str) -> bool:
        """Whether an earlier commit in the cache has these same weights, as it does if only the card has changed."""
        return bool(self.revision) and _hash_of_weights(self.folder.parent / commit) == _hash_of_weights(self.folder)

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
    if isinstance(model, Source):
        return model
    name, folder = str(model), Path(model).expanduser()
    if folder.is_dir():
        source = Source(str(folder.resolve()), folder)
    elif isinstance(model, Path) or folder.exists() or name.startswith((".", "/", "~")):
        raise UserError(f"{name} is not a folder. Give a model's folder, or its name on Hugging Face.")
    else:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with hub_errors(name, "model"), disable_progress_bars():
            folder = Path(snapshot_download(name, allow_patterns=SMALL_FILES))
        source = Source(name, folder, folder.name)
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} holds no model: it has no config.json. If its training was stopped, add --resume.")
    return source


def _hash_of_weights(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
