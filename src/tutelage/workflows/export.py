"""A model as a GGUF file for llama.cpp, with a Modelfile for Ollama beside it."""

from pathlib import Path

from tutelage.console import Reporter
from tutelage.engine.loading import choose_quant, load_for_serving
from tutelage.errors import UserError
from tutelage.formats.files import check_free, write_text
from tutelage.formats.generation_config import load_sampling
from tutelage.formats.gguf.modelfile import modelfile
from tutelage.formats.gguf.writer import Gguf
from tutelage.formats.hf_model import announce_text_only, load_config, load_family
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.formats.quantized import stored_bits
from tutelage.options import ExportOptions
from tutelage.workflows.quantize import quantized


def export(model: str | Path, options: ExportOptions, reporter: Reporter) -> Path:
    source, path = locate(model), Path(options.gguf).expanduser()
    if path.suffix != ".gguf" or '"' in path.name or not path.name.isprintable():
        raise UserError("--gguf needs a file name that ends in .gguf and has no quotes, such as model.gguf.")
    beside, encoder, quant = path.with_suffix(".Modelfile"), load_encoder(source), choose_quant(source, options.quant)
    calibrates = quant == "int4" and not stored_bits(source)
    if options.calibration and not calibrates:
        raise UserError("--calibration is for --quant int4, on a model that is not yet quantized.")
    for target in path, beside:
        check_free(target, options.overwrite)
    config = load_config(source)
    file = Gguf(source.short_name, load_family(source).gguf_for(config), config, encoder)
    recipe = modelfile(path.name, encoder, load_sampling(source), reporter)
    announce_text_only(source, reporter)
    weights, measure = (
        quantized(source, 4, options, reporter) if calibrates else (load_for_serving(source, quant), None)
    )
    file.write(path, weights, quant, reporter)
    write_text(beside, recipe)
    if measure:
        reporter.say(str(measure(path)))
    return path
