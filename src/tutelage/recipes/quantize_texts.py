"""The texts on which a quantized model is calibrated and checked: the user's, and the model's own for the rest."""

import random
from importlib.resources import files
from typing import NamedTuple

from tutelage.console import count, say
from tutelage.data.account import announce
from tutelage.data.examples import encode_rows
from tutelage.data.reader import read
from tutelage.engine.assistant import Assistant
from tutelage.engine.engine import Request
from tutelage.engine.sampling import Sampler, Sampling
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source
from tutelage.options import CalibrationOptions, LoadOptions

TEXT_TOKENS = 256  # in each text that the model writes
MAX_LENGTH = 1024  # of the user's
CHECK_TOKENS = 4096


class Texts(NamedTuple):
    calibration: list[list[int]]
    check: list[list[int]]
    checks_given: bool  # whether the check is on the user's text


def choose_texts(source: Source, bits: int, options: CalibrationOptions) -> Texts:
    wanted = CHECK_TOKENS + (options.calibration_tokens if bits == 4 else 0)
    given = _of_user(source, wanted, options) if options.calibration else []
    if options.calibration and (lacking := wanted - sum(map(len, given))) > 0:
        say(f"{options.calibration} is {count(lacking, 'token')} short, so the model writes the rest.")
    written = _by_model(source, wanted - sum(map(len, given)), options.seed)
    # The check takes the user's text where there is any, but at most a fifth of it.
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


def _of_user(source: Source, tokens: int, options: CalibrationOptions) -> list[list[int]]:
    assert options.calibration
    rows = announce(read([options.calibration], **options.reading)).rows
    rows = random.Random(options.seed).sample(rows, min(len(rows), tokens // 8))
    encoded = encode_rows(rows, load_encoder(source), min(MAX_LENGTH, load_config(source).context))
    return _first([example.tokens for example in encoded.announce("calibration").examples], tokens)


def _by_model(source: Source, tokens: int, seed: int) -> list[list[int]]:
    """Plain texts that go on from a random token. From a chat model, each third is a conversation instead."""
    if tokens <= 0:
        return []
    say(f"The model is writing {count(tokens, 'token')} to be measured on.")
    writer, chance = Assistant(source, LoadOptions(quant="int8")), random.Random(seed)
    encoder, length = writer.encoder, min(TEXT_TOKENS, writer.engine.context)
    questions = (files("tutelage") / "bundled/general_prompts.txt").read_text("utf-8").splitlines()
    words = [
        token
        for token in range(min(8000, encoder.tokenizer.size))
        if encoder.tokenizer.bytes_of(token).strip().isalpha()
    ]
    texts: list[list[int]] = []
    while (lacking := tokens - sum(map(len, texts))) > 0:
        requests = []
        for number in range(len(texts), len(texts) + -(-lacking // length)):
            prompt = encoder.prompt([{"role": "user", "content": chance.choice(questions)}])
            if number % 3 or not encoder.template or len(prompt) >= length:
                prompt = [*encoder.raw("a")[0], chance.choice(words)]
            requests.append(
                Request(prompt, Sampler(Sampling(seed=seed), number), length - len(prompt), encoder.stop_ids)
            )
        for request, outputs in zip(requests, writer.engine.complete(requests), strict=True):
            if request.failure:
                raise request.failure
            texts.append(request.prompt + [output.token for output in outputs])
    return texts
