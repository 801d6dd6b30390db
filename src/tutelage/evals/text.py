"""Evaluation of a pretrained model: how well it predicts held-out text, and what it writes."""

import math
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tutelage.batch import Example
from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine
from tutelage.engine.generate import generate
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.evals.report import SAMPLES, EvalReport
from tutelage.evals.results import Output, Outputs, Sample
from tutelage.evals.runner import run_models
from tutelage.models.transformer import Transformer
from tutelage.options import Device, EvalOptions
from tutelage.text.chat import ChatEncoder

OPENING_TOKENS, SAMPLE_TOKENS = 8, 48


def _bytes(row: Example, encoder: ChatEncoder) -> int:
    """The end of a document counts as one."""
    tokens = (row.tokens[index] for index in row.targets)
    return sum(1 if token == encoder.end_of_text else len(encoder.tokenizer.bytes_of(token)) for token in tokens)


def bits_per_byte(loss: float, rows: list[Example], encoder: ChatEncoder) -> float:
    """Unlike the loss per token, this compares across tokenizers."""
    return loss / math.log(2) * sum(len(row.targets) for row in rows) / sum(_bytes(row, encoder) for row in rows)


def continuations(model: Transformer, encoder: ChatEncoder, rows: list[Example]) -> list[Sample]:
    engine, decode = Engine(model, slots=SAMPLES), encoder.tokenizer.decode
    split = min(OPENING_TOKENS, engine.max_seq_len // 2)
    length = min(SAMPLE_TOKENS, engine.max_seq_len - split)
    prompts, sampling = [row.tokens[:split] for row in rows], SamplingParams(0.8, seed=0)
    written = generate(engine, encoder, prompts, length, sampling, raw=True, ignore_eos=True)
    return [
        Sample(decode(row.tokens[:split]), decode(row.tokens[split : split + length]), decode(own.tokens))
        for row, own in zip(rows, written, strict=True)
    ]


def evaluate_text(model: Path, against: Any, examples: list[Example], device: Device, reporter: Reporter) -> EvalReport:
    """Both models must have the tokenizer that made the examples."""

    def predict(llm: LLM, _: object) -> Outputs:
        engine, encoder = llm.engine, llm.encoder
        cut = [example.cut(engine.max_seq_len) for example in examples]
        samples = continuations(engine.model, encoder, examples[:SAMPLES])
        parts = enumerate(zip_longest(cut, engine.score(cut), samples))
        return {i: Output([logprobs], sample, {"bytes": _bytes(e, encoder)}) for i, (e, logprobs, sample) in parts}

    rows = [Row("", [], None, str(i), {}) for i in range(len(examples))]  # each example is its own group
    options = EvalOptions(against=against, quant="none", device=device)
    return EvalReport.of("text", run_models(model, rows, options, reporter, predict, with_drift=False))
