"""Reads and encodes data exactly as training would, and trains nothing."""

from collections.abc import Sequence
from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.examples import choose_max_length, encode_rows
from tutelage.data.inspection import Inspection
from tutelage.data.reader import read
from tutelage.data.thinking import choose_thinking
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.options import InspectOptions, is_on


def inspect(data: Sequence[str | Path], options: InspectOptions, reporter: Reporter) -> Inspection:
    dataset, source = read(data, reporter=reporter, **options.reading), locate(options.model)
    encoder = load_encoder(source).for_training(any(row.kind == "answer" for row in dataset.rows), options.system)
    encoder = encoder.with_thinking(is_on(choose_thinking(encoder, dataset.rows, options.thinking, reporter)))
    max_length = choose_max_length(options.max_length, load_config(source).max_seq_len)
    return Inspection(dataset, encode_rows(dataset.rows, encoder, max_length), encoder.tokenizer)
