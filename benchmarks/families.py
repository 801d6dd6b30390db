"""Qwen3.5-0.8B and Gemma-3-270M at their published shapes, with random weights, beside TRL and llama.cpp."""

import json
import sys
from pathlib import Path

import training
from common import TUTELAGE, Comparison, run

from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import locate

_QWEN = {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584}
_QWEN |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
_GEMMA = {"model_type": "gemma3_text", "vocab_size": 262_144, "hidden_size": 640, "intermediate_size": 2048}
_GEMMA |= {"num_hidden_layers": 18, "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
SHAPES = {"qwen3.5": _QWEN, "gemma3": _GEMMA}
ROWS = {"banking77/train.csv": 64, "dolly/dolly_4000.jsonl": 16}


def _make(folder: Path, family: str, tokenizer_of: str) -> None:
    """The tokenizer is another model's, filled up with words so that every token that is drawn has text to stream."""
    import transformers

    source, shape = locate(tokenizer_of), SHAPES[family]
    folder.mkdir()
    stops = save_encoder(folder, load_encoder(source), source)
    ids = {"eos_token_id": stops[0], "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(**shape, **ids, tie_word_embeddings=True, max_position_embeddings=32_768)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    definition, settings = (json.loads((folder / f"tokenizer{end}.json").read_bytes()) for end in ("", "_config"))
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), shape["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def _model(family: str, tokenizer_of: str, scratch: Path) -> str:
    """Made by another process, so that this one stays small."""
    if not (folder := scratch / family).exists():
        run([sys.executable, __file__, folder, family, tokenizer_of])
    return str(folder)


def sft(data: Path, tokenizer_of: str, scratch: Path, precision: str, family: str) -> list[Comparison]:
    model = _model(family, tokenizer_of, scratch)
    return [row for name, rows in ROWS.items() for row in training.sft(data / name, model, rows, scratch, precision)]


def serve(tokenizer_of: str, scratch: Path, family: str) -> list[Comparison]:
    import serving

    model, gguf = _model(family, tokenizer_of, scratch), scratch / f"{family}.gguf"
    run([*TUTELAGE, "export", model, "--gguf", gguf, "--quant", "none", "--overwrite"])
    return serving.compare(model, gguf, rounds=3, works={"int8": [serving.ONE, serving.MANY, serving.PROMPT]})


if __name__ == "__main__":
    _make(Path(sys.argv[1]), *sys.argv[2:])
