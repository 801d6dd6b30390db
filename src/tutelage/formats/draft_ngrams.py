"""draft_ngrams.json: the n-gram model from which the engine proposes a tuned model's next tokens."""

from pathlib import Path

from tutelage.errors import UserError
from tutelage.formats.files import read_json, write_json
from tutelage.formats.hub import DRAFT_NGRAMS, Source

FORMAT_VERSION = 1
type Ngrams = dict[int, tuple[int, float]]  # by the CRC-32 of a context, its likeliest next token and its probability


def save_ngrams(folder: Path, ngrams: Ngrams) -> None:
    if ngrams:
        entries = [f"{key} {token} {probability}" for key, (token, probability) in sorted(ngrams.items())]
        write_json(folder / DRAFT_NGRAMS, {"format_version": FORMAT_VERSION, "ngrams": entries})


def load_ngrams(source: Source, vocab_size: int) -> Ngrams:
    """Empty for a model that has none. They only save time, so those of a later format are passed over."""
    stored = read_json(path := source.file(DRAFT_NGRAMS))
    if stored.get("format_version") != FORMAT_VERSION:
        return {}
    try:
        ngrams = {int(key): (int(token), float(chance)) for key, token, chance in map(str.split, stored["ngrams"])}
        if all(0 <= token < vocab_size and 0 <= chance < 1 for token, chance in ngrams.values()):
            return ngrams
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(f"{path} is damaged, or is of another model. Delete it: the model answers the same without it.")
