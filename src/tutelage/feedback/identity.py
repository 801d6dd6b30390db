"""Recognizes a model by its weights, wherever its folder is."""

from contextlib import suppress
from pathlib import Path

from tutelage.errors import UserError
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hf_model import check_weights
from tutelage.formats.hub import Source, locate


def located(name: str) -> Source | None:
    with suppress(UserError):
        return locate(name)
    return None


def identity(source: Source, workspace: Workspace) -> str:
    """`Source.identity`, cached in the workspace: hashing the weights would add seconds to each start."""
    if source.revision and not source.base:
        return source.identity()
    key = source.name, source.stamp()
    if cached := workspace.read("SELECT identity FROM identities WHERE folder = ? AND stamp = ?", *key):
        return cached[0][0]
    found = source.identity()
    with suppress(UserError):  # a read-only workspace goes without the cache
        workspace.write("REPLACE INTO identities VALUES (?, ?, ?)", *key, found)
    return found


def is_model(source: Source, name: str, wanted: str | None, workspace: Workspace) -> bool:
    """Whether `source` is the model that was recorded under this name and identity."""
    if wanted is None:  # version 1 recorded only names
        return Path(source.name).name == Path(name).name
    if source.revision and source.name == name and identity(source, workspace) != wanted:
        check_weights(source)  # a commit may change only the model's card
        return source.unchanged_since(wanted)
    return identity(source, workspace) == wanted
