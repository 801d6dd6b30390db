"""Small random models that `transformers` makes and saves, and what tests ask of them."""

import json
import time
from copy import deepcopy
from functools import cache
from importlib.resources import files

import tokenizers
import torch
import transformers

from tutelage.batch import Example, pack
from tutelage.engine.engine import Engine, Request
from tutelage.formats.hf_model import load_model
from tutelage.formats.hub import locate
from tutelage.models.packed import hidden_at_targets

INSTRUCT, BASE, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"

VOCABULARY = 403  # neither it nor any width fills a kernel's block
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 172,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_DEEPSEEK = _LLAMA | {"num_key_value_heads": 6, "q_lora_rank": 40, "kv_lora_rank": 20, "qk_nope_head_dim": 12}
_DEEPSEEK |= {"qk_rope_head_dim": 8, "v_head_dim": 10, "first_k_dense_replace": 1, "moe_intermediate_size": 44}
_DEEPSEEK |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
_LITE = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "attention_bias": True,
    "norm_topk_prob": False,
    "v_head_dim": 24,
}
_LITE |= {
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": _ROPE | {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.0},
}
_FOUR = _LLAMA | {"num_hidden_layers": 4}
_LONG = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1, 1.1, 1.3], "long_factor": [1.5, 3, 7]}
_PHI = {"hidden_size": 48, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 96}
_GROWING = _ROPE | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 0.6}
_GRANITE4 = {"num_local_experts": 0, "shared_intermediate_size": 100, "position_embedding_type": "rope"}
_GRANITE4 |= {"layer_types": ["attention"] * 2, "mamba_n_heads": 4}
_MAMBA = {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3, "mamba_d_state": 12}
_MAMBA |= {"position_embedding_type": "nope"}
_LFM2 = {"full_attn_idxs": [1], "num_hidden_layers": 3, "block_multiple_of": 20, "block_ffn_dim_multiplier": 0.9}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44, "norm_topk_prob": True}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
_WINDOWS = ["sliding_attention", "full_attention"]
_GEMMA = _LLAMA | {"head_dim": 16, "sliding_window": 21, "final_logit_softcapping": 2.5, "layer_types": _WINDOWS}
_STRETCHED = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2000.0}}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SHARING = {"num_hidden_layers": 4, "layer_types": _WINDOWS * 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_SHARING |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY}
# Real models' widths are whole vectors, which takes them through the fused kernels.
ALIGNED = {"hidden_size": 96, "intermediate_size": 80, "head_dim": 32}
NEWER = {
    "smollm3": ("smollm3", _FOUR),
    "phi3": ("phi3", _LLAMA | _PHI | {"rope_parameters": _LONG, "sliding_window": 512, "tie_word_embeddings": True}),
    "granite": ("granite", _LLAMA | _GRANITE),
    "granite4": ("granitemoehybrid", _LLAMA | _GRANITE | _GRANITE4),
    "granite4-h": ("granitemoehybrid", _LLAMA | _GRANITE | _GRANITE4 | _MAMBA),
    "lfm2": ("lfm2", _LLAMA | _LFM2),
    "ministral3": ("ministral3", _LLAMA | {"head_dim": 16, "rope_parameters": _GROWING}),
    "qwen3-moe": ("qwen3_moe", _LLAMA | _EXPERTS | {"head_dim": 16}),
    "qwen3.5": (
        "qwen3_5_text",
        _LLAMA | _DELTA | {"head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2},
    ),
    "gemma3": ("gemma3_text", _GEMMA | {"query_pre_attn_scalar": 24, "rope_parameters": _STRETCHED}),
    "gemma4": ("gemma4_text", _GEMMA4 | _SHARING),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4),
}
FAMILIES = NEWER | {
    "deepseek": ("deepseek_v3", _DEEPSEEK),
    "deepseek-lite": ("deepseek_v3", _DEEPSEEK | _LITE),
    "gpt2": ("gpt2", {"n_embd": 72, "n_head": 6, "n_layer": 2, "n_positions": 256}),
    "gpt2-relu": ("gpt2", {"n_embd": 64, "n_head": 2, "n_layer": 1, "n_positions": 256, "activation_function": "relu"}),
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3}),
    "yarn": ("qwen2", _LLAMA | {"rope_parameters": _ROPE | {"rope_type": "yarn"}}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 21}),
    "qwen2": ("qwen2", _LLAMA | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 40}),
}


@cache
def _vocabulary(markers):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", *markers],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([(files("tutelage") / "bundled/support_desk.csv").read_text("utf-8")], trainer)
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>"), bos=None):
    """The last marker ends a turn, and is also the padding, as SmolLM2's is."""
    backend = tokenizers.Tokenizer.from_str(_vocabulary(markers if template else ()))
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    end = markers[-1] if template else "<|endoftext|>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, bos_token=bos, chat_template=template
    )


def make_model(folder, family="llama", tokenizer=None, **changes):
    """`family` may be any `model_type`. Norms and biases are random too, so that leaving one out shows."""
    tokenizer, (kind, settings) = tokenizer or make_tokenizer(), FAMILIES.get(family, (family, _LLAMA))
    ids = {"vocab_size": VOCABULARY, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.08, **deepcopy(ids | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith(("correction_bias", "layer_scalar"))]
    for parameter in [*model.parameters(), *biases]:
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # from heads that remember for hundreds of tokens to those that forget at once
            parameter.data = torch.linspace(-6, 2, len(parameter))
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            parameter.data *= 6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def ours(folder):
    model = load_model(locate(folder))
    model.compute_in(torch.float32)
    return model


@torch.no_grad()
def their_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@torch.no_grad()
def our_logits(model, tokens):
    return model.logits(hidden_at_targets(model, pack([whole([*tokens, 0])])))


def whole(tokens):
    return Example(tokens, list(range(1, len(tokens))))


def random_tokens(length, seed=0):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def family_of_rows():
    """Long and short rows that branch twice, with a repeat, a row that is another's prefix, and a stranger."""
    system, question = random_tokens(30, 1), random_tokens(70, 2)
    rows = [system + question + random_tokens(length, length) for length in (3, 8, 90)]
    rows += [system + random_tokens(5, 9), system + question[:20], rows[0], random_tokens(12, 7)]
    return [Example(row, list(range(len(row) // 3, len(row)))) for row in rows]


def cached_and_uncached_differ_by(model):
    """A prompt in uneven chunks, and then a token at a time."""
    tokens, rows = random_tokens(120), []

    def follow(logits):
        rows.append(torch.tensor(logits))
        return tokens[69 + len(rows)]

    Engine(model, step_tokens=27).complete([Request(tokens[:70], follow, 50)])
    short = model.config.long_rope_after or 0  # until then, a sequence has other positions
    expected = torch.cat([our_logits(model, tokens[: short or 1])[69:], our_logits(model, tokens)[max(69, short) : -1]])
    return (torch.stack(rows) - expected).abs().mean() / expected.std()


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def until(condition):
    """Wait for what another thread or process is doing."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
