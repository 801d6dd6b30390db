"""Shrinks a model, and measures what that costs on text that the calibration did not see."""

from pathlib import Path

from tutelage.engine.assistant import load_for_serving
from tutelage.errors import UserError
from tutelage.evals.fidelity import Fidelity, fidelity
from tutelage.formats.hf_model import check_head, raw_config
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import Source, locate
from tutelage.formats.quantized import WEIGHTS, save_quantized, stored_bits
from tutelage.hardware import reuse_freed_memory
from tutelage.model.transformer import Transformer
from tutelage.options import CalibrationOptions, QuantizeOptions
from tutelage.quant.calibration import calibrate
from tutelage.quant.rounding import BITS, quantize_vocabulary
from tutelage.recipes.quantize_texts import choose_texts
from tutelage.train.folder import RunFolder


def quantize(model: str | Path, options: QuantizeOptions) -> Fidelity:
    source = locate(model)
    if stored_bits(source):
        raise UserError(f"{source.name} is already quantized. Start from the model that it was made from.")
    check_head(source, scalar=False)
    folder = RunFolder(options, source.name)
    with folder.claimed("quantize", options, {}, [source]):
        small, result = quantized(source, BITS[options.quant], options)
        save_encoder(folder.path, load_encoder(source), source)
        save_quantized(folder.path, small, raw_config(source), BITS[options.quant])
        result = result.with_size((folder.path / WEIGHTS).stat().st_size)
        folder.update(finished=True, fidelity=result.as_json())
    return result


def quantized(source: Source, bits: int, options: CalibrationOptions) -> tuple[Transformer, Fidelity]:
    texts = choose_texts(source, bits, options)
    if bits == 4:
        reuse_freed_memory()
        small = load_for_serving(source, "none")
        calibrate(small, texts.calibration)
        quantize_vocabulary(small)
    else:
        small = load_for_serving(source, "int8")
    return small, fidelity(load_for_serving(source, "none"), small, texts.check, f"int{bits}", texts.checks_given)
