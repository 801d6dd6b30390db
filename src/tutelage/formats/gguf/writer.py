"""Writes a GGUF file."""

from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from tutelage.config import ModelConfig
from tutelage.console import Reporter, count
from tutelage.formats.files import atomic_write
from tutelage.formats.gguf.limits import check_expressible
from tutelage.formats.gguf.shape import describe
from tutelage.formats.gguf.tensors import tensors
from tutelage.formats.gguf.vocabulary import add_vocabulary
from tutelage.models.family import GgufSpec
from tutelage.models.transformer import Transformer
from tutelage.text.chat import ChatEncoder

_FILE_TYPES = {"none": LlamaFileType.ALL_F32, "int8": LlamaFileType.MOSTLY_Q8_0, "int4": LlamaFileType.MOSTLY_Q4_0}
_ALWAYS_FLOATS = "position_embd.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight", "conv.weight", "ssm_a", "ssm_d"


class Gguf:
    """Making one checks that GGUF can express the model, before any weight is read."""

    def __init__(self, name: str, spec: GgufSpec, config: ModelConfig, encoder: ChatEncoder) -> None:
        self._spec = spec
        check_expressible(spec, config)
        self._writer = GGUFWriter(None, spec.architecture)
        self._writer.add_name(name)
        describe(self._writer, spec, config)
        add_vocabulary(self._writer, encoder, config.vocab_size, spec.tokenizer)

    def write(self, path: Path, model: Transformer, quant: str, reporter: Reporter) -> None:
        writer, unquantized = self._writer, 0
        writer.add_file_type(_FILE_TYPES[quant])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        for name, array, kind in tensors(self._spec, model):
            writer.add_tensor(name, array, raw_dtype=kind)
            unquantized += array.ndim > 1 and kind == GGMLQuantizationType.F32 and not name.endswith(_ALWAYS_FLOATS)
        if unquantized and quant != "none":
            reporter.say(
                f"Stored as floats, because their rows are not whole blocks of 32: {count(unquantized, 'tensor')}."
            )
        with atomic_write(path) as partial:
            try:
                writer.write_header_to_file(partial)
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
