"""Shrinks a model, and measures what that costs on text that the calibration did not see."""

from collections.abc import Callable
from pathlib import Path

from tutelage.console import Reporter
from tutelage.engine.loading import calibrated_int4, load_for_serving
from tutelage.errors import UserError
from tutelage.evals.quantization_error import QuantizationReport, evaluate_quantization
from tutelage.formats.draft_ngrams import load_ngrams, save_ngrams
from tutelage.formats.hf_model import announce_text_only, check_head, raw_config
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import Source, locate
from tutelage.formats.quantized import WEIGHTS, save_quantized, stored_bits
from tutelage.methods.job import open_folder
from tutelage.models.quant.rounding import BITS
from tutelage.models.transformer import Transformer
from tutelage.options import CalibrationOptions, QuantizeOptions
from tutelage.workflows.quantize_texts import choose_texts


def quantize(model: str | Path, options: QuantizeOptions, reporter: Reporter) -> QuantizationReport:
    source = locate(model)
    if stored_bits(source):
        raise UserError(f"{source.name} is already quantized. Start from the model that it was made from.")
    check_head(source, scalar=False)
    folder, bits = open_folder(options, source.name, reporter), BITS[options.quant]
    with folder.claimed("quantize", options, {}, [source]):
        announce_text_only(source, reporter)
        small, measure = quantized(source, bits, options, reporter)
        save_encoder(folder.path, load_encoder(source), source)
        save_ngrams(folder.path, load_ngrams(source, small.config.vocab_size))
        save_quantized(folder.path, small, raw_config(source), bits)
        folder.publish()
        result = measure(folder.out / WEIGHTS)
        folder.update(finished=True, fidelity=result.as_json())
    return result


def quantized(
    source: Source, bits: int, options: CalibrationOptions, reporter: Reporter
) -> tuple[Transformer, Callable[[Path], QuantizationReport]]:
    """The quantized model, and a function that measures it once it is safely in a file."""
    texts = choose_texts(source, bits, options, reporter)
    small = calibrated_int4(source, texts.calibration, reporter) if bits == 4 else load_for_serving(source, "int8")

    def measure(file: Path) -> QuantizationReport:
        exact = load_for_serving(source, "none")
        return evaluate_quantization(exact, small, texts.check, f"int{bits}", texts.checks_given, file.stat().st_size)

    return small, measure
