"""Loads a model's weights in the form in which they are served: exact, rounded, or calibrated."""

import hashlib
import random
from contextlib import suppress
from pathlib import Path

from tutelage.backends.cpu.arena import reserve
from tutelage.console import SILENT, Reporter, count
from tutelage.engine.engine import Engine
from tutelage.engine.generate import general_prompts, generate
from tutelage.engine.sampling import SamplingParams
from tutelage.errors import UserError
from tutelage.formats.files import read_json
from tutelage.formats.hf_model import load_config, load_model
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source
from tutelage.formats.quantized import load_quantized, save_quantized, stored_bits
from tutelage.hardware import DTYPES, reuse_freed_memory
from tutelage.models.quant.calibration import calibrate
from tutelage.models.quant.rounding import BITS, SERVING_PEAK, layer_quantizer, quantize_vocabulary, quantized_bytes
from tutelage.models.transformer import Transformer

CALIBRATION_TOKENS = 8192
SAMPLE_TOKENS = 256  # in each calibration text that the model writes
# About 2B weights. Calibration holds a model in fp32, which defeats the purpose of serving a larger one in INT4.
MAX_CALIBRATED_BYTES = 1200 * 10**6


def choose_quant(source: Source, wanted: str) -> str:
    """A quantized model is never rounded again."""
    stored = f"int{bits}" if (bits := stored_bits(source)) else None
    if wanted in BITS and stored not in (None, wanted):
        raise UserError(f"{source.name} is stored in {stored}. Leave out --quant, or use the model it was made from.")
    return (stored or "int8") if wanted == "auto" else wanted


def load_for_serving(
    source: Source, quant: str, precision: str = "fp32", reporter: Reporter = SILENT, *, calibrated: bool = False
) -> Transformer:
    """INT4 weights are rounded to nearest, which garbles a small model's text, unless they are `calibrated`."""
    if quant not in BITS:
        model = load_model(source)
    elif stored_bits(source):
        model = load_quantized(source, load_config(source))
    elif (size := quantized_bytes(load_config(source), BITS[quant])) < MAX_CALIBRATED_BYTES and calibrated:
        model = _cached_int4(source, reporter)
    else:
        with reserve(size):
            model = quantize_vocabulary(load_model(source, layer_quantizer(BITS[quant], SERVING_PEAK)))
    model.requires_grad_(False).compute_in(DTYPES[precision])
    return model


def calibrated_int4(source: Source, texts: list[list[int]], reporter: Reporter) -> Transformer:
    reuse_freed_memory()
    calibrate(model := load_for_serving(source, "none"), texts, reporter)
    return quantize_vocabulary(model)


def _cached_int4(source: Source, reporter: Reporter) -> Transformer:
    """The cache holds one copy for each model name, which is replaced when the model's weights change."""
    from huggingface_hub import constants

    folder = Path(constants.HF_ASSETS_CACHE, "tutelage/int4", hashlib.sha256(source.name.encode()).hexdigest()[:16])
    origin = {"name": source.name, "identity": source.identity()}
    if read_json(folder / "config.json").get("origin") == origin:
        return load_quantized(Source(source.name, folder), load_config(source))
    reporter.say(f"Calibrating {source.short_name} for INT4. This is done once: {folder} keeps the result.")
    model = calibrated_int4(source, sample_texts(source, CALIBRATION_TOKENS, seed=0, reporter=reporter), reporter)
    with suppress(UserError):  # a service account may have no cache that it can write
        save_quantized(folder, model, {"origin": origin}, 4)
    return model


def sample_texts(source: Source, tokens: int, seed: int, reporter: Reporter) -> list[list[int]]:
    """Calibration text that the model writes: continuations of a random word. A third of a chat model's are chats."""
    if tokens <= 0:
        return []
    reporter.say(f"The model is writing {count(tokens, 'token')} to be measured on.")
    engine, encoder, rng = Engine(load_for_serving(source, "int8")), load_encoder(source), random.Random(seed)
    length, tokenizer = min(SAMPLE_TOKENS, engine.max_seq_len), encoder.tokenizer
    questions, sampling = general_prompts(), SamplingParams(seed=seed)
    words = [token for token in range(min(8000, tokenizer.size)) if tokenizer.bytes_of(token).strip().isalpha()]
    texts: list[list[int]] = []
    while (lacking := tokens - sum(map(len, texts))) > 0:
        prompts = []
        for number in range(len(texts), len(texts) + -(-lacking // length)):
            prompt = encoder.prompt([{"role": "user", "content": rng.choice(questions)}])
            if number % 3 or not encoder.template or len(prompt) >= length:
                prompt = [*encoder.raw("a")[0], rng.choice(words)]
            prompts.append(prompt)
        limits = [length - len(prompt) for prompt in prompts]
        completions = generate(engine, encoder, prompts, limits, sampling, first_stream=len(texts), raw=True)
        texts += [prompt + own.tokens for prompt, own in zip(prompts, completions, strict=True)]
    return texts
