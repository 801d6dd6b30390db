"""The texts on which a quantized model is calibrated and checked: the user's, and the model's own for the rest."""

import random
from typing import NamedTuple

from tutelage.console import Reporter, count
from tutelage.data.account import announce
from tutelage.data.examples import encode_rows
from tutelage.data.reader import read
from tutelage.engine.loading import sample_texts
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source
from tutelage.options import CalibrationOptions

MAX_LENGTH = 1024  # of a row of the user's, in tokens
CHECK_TOKENS = 4096


class Texts(NamedTuple):
    calibration: list[list[int]]
    check: list[list[int]]
    checks_given: bool  # whether the check is on the user's text


def choose_texts(source: Source, bits: int, options: CalibrationOptions, reporter: Reporter) -> Texts:
    wanted = CHECK_TOKENS + (options.calibration_tokens if bits == 4 else 0)
    given = _of_user(source, wanted, options, reporter) if options.calibration else []
    if options.calibration and (lacking := wanted - sum(map(len, given))) > 0:
        reporter.say(f"{options.calibration} is {count(lacking, 'token')} short, so the model writes the rest.")
    written = sample_texts(source, wanted - sum(map(len, given)), options.seed, reporter)
    # Measure on the user's text if there is any, and leave at least four fifths of it for calibration.
    check = _first(given[: len(given) // 5] or written, CHECK_TOKENS)
    rest = [text for text in given + written if not any(text is other for other in check)]
    return Texts(rest, check, len(given) >= 5)


def _first(texts: list[list[int]], tokens: int) -> list[list[int]]:
    """As many of the texts as make up this many tokens."""
    taken = []
    for text in texts:
        if tokens <= 0:
            break
        taken.append(text)
        tokens -= len(text)
    return taken


def _of_user(source: Source, tokens: int, options: CalibrationOptions, reporter: Reporter) -> list[list[int]]:
    assert options.calibration
    rows = announce(read([options.calibration], reporter=reporter, **options.reading), reporter).rows
    rows = random.Random(options.seed).sample(rows, min(len(rows), tokens // 8))
    encoded = encode_rows(rows, load_encoder(source), min(MAX_LENGTH, load_config(source).max_seq_len))
    return _first([example.tokens for example in encoded.announce("calibration", reporter).examples], tokens)
