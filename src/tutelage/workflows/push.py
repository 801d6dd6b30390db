"""Uploads a model's folder to the Hugging Face Hub, with a model card."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from tutelage.console import Reporter
from tutelage.errors import UserError
from tutelage.formats.generation_config import load_generation_config
from tutelage.formats.hf_model import check_weights
from tutelage.formats.hub import ADAPTER_WEIGHTS, SMALL_FILES, Source, locate
from tutelage.options import PushOptions
from tutelage.workflows.model_card import model_card

CARD = "README.md"
# Only files with these names are uploaded, so nothing else in the folder can leak: ratings, checkpoints, reports, rows.
_MODEL_FILES = [*SMALL_FILES, "model*.safetensors", ADAPTER_WEIGHTS]
_MODEL_FILES += ["added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"]
_PAPERS = CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE"


def push(folder: str | Path, repo: str, options: PushOptions, reporter: Reporter) -> str:
    """Everything goes in one commit, so the repository never holds half a model. Returns its address."""
    source, api = _whole_model(folder), HfApi()
    with _upload_errors(repo):
        url = api.create_repo(repo, private=not options.public, exist_ok=True)
        info = api.model_info(url.repo_id)
    there = {file.rfilename for file in info.siblings or []} - {".gitattributes"}
    if not (info.private or options.public):
        raise UserError(f"{url.repo_id} is public. Add --public if anyone may have this model, or choose another name.")
    if there and not options.overwrite:
        raise UserError(f"{url.repo_id} already holds files. Add --overwrite, or choose another name.")

    files = publishable_files(source, url.repo_id)
    stale = sorted(filter(_is_model_file, there - files.keys()))  # an old shard or template would be loaded too
    reporter.say(f"Uploading to the {'private' if info.private else 'public'} {url.repo_id}: {', '.join(files)}.")
    operations = [*map(CommitOperationAdd, files, files.values()), *map(CommitOperationDelete, stale)]
    with _upload_errors(repo):
        api.create_commit(url.repo_id, operations, commit_message="Upload with Tutelage")  # type: ignore[arg-type]
    return str(url)


def _whole_model(folder: str | Path) -> Source:
    if not Path(folder).expanduser().is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder of the model to upload.")
    source = locate(Path(folder))
    if source.base and not source.base.revision:
        raise UserError(f"{folder} is an adapter whose base is only on this machine. Push the merged model instead.")
    check_weights(source)
    return source


def publishable_files(source: Source, repo: str) -> dict[str, Path | bytes]:
    """By name. The folder's own card, if it has one, takes the place of ours."""
    paths = (path for path in sorted(source.folder.iterdir()) if path.is_file())
    files: dict[str, Path | bytes] = {p.name: p for p in paths if _is_model_file(p.name) or p.name in _PAPERS}
    if "generation_config.json" in files:  # an old folder's sampling defaults depend on run.json, which stays here
        files["generation_config.json"] = json.dumps(load_generation_config(source), indent=2).encode()
    return files if CARD in files else files | {CARD: model_card(source, repo).encode()}


def _is_model_file(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in _MODEL_FILES)


@contextmanager
def _upload_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise UserError(f"{repo} is not a valid name on Hugging Face. Give one like owner/model.") from None
    except (OSError, ValueError, RuntimeError, errors.HTTPError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(f"Hugging Face refused. Set HF_TOKEN to a token that may write to {repo}.") from None
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not upload to {repo} ({cause}). The same command tries again.") from None
