"""Every family, with each of its features on, through all that a user does with a model."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from family_checks import QUICK, TOKENS, assert_goes_through_everything, assert_llama_cpp_agrees
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import (
    ALIGNED,
    FAMILIES,
    NEWER,
    VOCABULARY,
    edit_json,
    make_model,
    make_tokenizer,
    our_logits,
    ours,
    their_logits,
    theirs,
    whole,
)

import tutelage
from tutelage.engine.engine import Engine
from tutelage.engine.loading import load_for_serving
from tutelage.errors import UserError
from tutelage.formats.hf_config import parse_config, text_model
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate

LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*NEWER, "llama", "gpt2", "mistral", "qwen2", "qwen3", "deepseek"]),
        *((family, ALIGNED) for family in ["llama", "qwen3.5", "gemma4"]),
        ("granite4-h", ALIGNED | {"mamba_n_heads": 6, "mamba_d_state": 16}),
        ("qwen3-moe", ALIGNED | {"moe_intermediate_size": 48}),
        ("deepseek", {"hidden_size": 96, "moe_intermediate_size": 48, "qk_rope_head_dim": 32} | LATENT),
        ("gpt2", {"n_embd": 96}),
    ],
    ids=lambda value: value if isinstance(value, str) else "aligned" if value else "odd",
)
def test_a_family_goes_through_everything(tiny, colours, tmp_path, family, changes):
    assert_goes_through_everything(tiny(family, **changes), colours, tmp_path)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "granite"])
def test_calibration_beats_plain_rounding(tiny, tmp_path, family):
    tutelage.quantize(tiny(family), quant="int4", out=tmp_path / "int4", calibration_tokens=4096)
    exact = torch.tensor(tutelage.load(tiny(family), quant="none").engine.score([whole(TOKENS)]))
    plain, calibrated = (
        (torch.tensor(Engine(load_for_serving(locate(each), "int4")).score([whole(TOKENS)])) - exact).abs().mean()
        for each in (tiny(family), tmp_path / "int4")
    )
    assert calibrated < plain


def test_a_base_gemma_grows_both_of_its_tables_for_chatml(colours, tmp_path):
    start = make_model(tmp_path / "start", "gemma4", make_tokenizer(None))
    tuned = tutelage.sft(colours, model=start, out=tmp_path / "out", steps=2, **QUICK).out
    tokens = [*TOKENS, VOCABULARY, VOCABULARY + 1]
    torch.testing.assert_close(our_logits(ours(tuned), tokens), their_logits(theirs(tuned), tokens), atol=2e-4, rtol=0)


_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
TOWERS = {
    "gemma3": ("gemma3", _EYES | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4", _EYES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "ministral3": ("mistral3", _EYES | {"model_type": "pixtral", "image_size": 32, "patch_size": 2}),
    "qwen3.5": (
        "qwen3_5",
        {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 72},
    ),
}


@pytest.mark.parametrize("family", TOWERS)
def test_a_checkpoint_with_a_tower_is_tuned_as_its_text_model(tiny, colours, tmp_path, family, capsys):
    # The class of Gemma 3 that has a tower forgets the cap, and that of Gemma 4 needs a padding token.
    changes = {"gemma3": {"final_logit_softcapping": None}, "gemma4": {"pad_token_id": 0}}.get(family, {})
    (kind, eyes), start, text = TOWERS[family], tmp_path / f"whole-{family}", theirs(tiny(family, **changes))
    tied = text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=eyes, tie_word_embeddings=tied
    )
    both = transformers.AutoModelForImageTextToText.from_config(config)
    both.model.language_model.load_state_dict(text.model.state_dict())
    both.lm_head.load_state_dict(text.lm_head.state_dict())
    both.save_pretrained(start, max_shard_size="200KB")
    make_tokenizer().save_pretrained(start)

    torch.testing.assert_close(our_logits(ours(start), TOKENS), their_logits(both.eval(), TOKENS), atol=1e-4, rtol=0)
    tuned = tutelage.sft(colours, model=start, out=tmp_path / "out", steps=3, lr=1e-2, **QUICK).out
    assert capsys.readouterr().err.count("Only its text model is loaded") == 1
    assert type(theirs(tuned)) is type(text)
    adapted = PeftModel.from_pretrained(theirs(start) if kind == "qwen3_5" else both, tuned / "adapter")
    for found in their_logits(adapted, TOKENS), our_logits(ours(tuned / "adapter"), TOKENS):
        torch.testing.assert_close(found, their_logits(theirs(tuned), TOKENS), atol=2e-4, rtol=0)


def test_granite4_without_positions_is_that_of_transformers_and_llama_cpp(tiny, tmp_path):
    start = tiny("granite4", position_embedding_type="nope")
    torch.testing.assert_close(our_logits(ours(start), TOKENS), their_logits(theirs(start), TOKENS), atol=1e-4, rtol=0)
    assert_llama_cpp_agrees(start, tmp_path)


def test_gemma4s_spare_keys_and_older_settings_change_nothing(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    edit_json(folder / "config.json", per_layer_config=None, global_head_dim=32, num_global_key_value_heads=1)
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 72)}, folder / "model.safetensors")
    assert torch.equal(our_logits(ours(folder), TOKENS), our_logits(ours(tiny("gemma4")), TOKENS))


_SIZES = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 12}
_USUAL = _SIZES | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "vocab_size": 99,
}
_FACTORS = {"type": "longrope", "short_factor": [1.0] * 9, "long_factor": [2.0] * 9}
_PHI = {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "partial_rotary_factor": 0.75}
_AXES = {"rope_theta": 1e7, "rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_QWEN = {f"linear_{size}": 4 for size in ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim")}
_QWEN |= {
    "linear_conv_kernel_dim": 4,
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
}
_LFM2 = {"block_ff_dim": 6656, "block_dim": 96, "block_norm_eps": 1e-5, "block_use_swiglu": True, "conv_dim_out": 96}
_LFM2 |= {"full_attn_idxs": [2, 5, 8], "num_heads": 4, "use_pos_enc": True, "tie_embedding": False, "rope_theta": 1e5}
_MAMBA = {"layer_types": ["mamba", "mamba", "attention"] * 4, "mamba_n_heads": 6, "num_local_experts": 0}
AS_PUBLISHED = [
    _USUAL | _LFM2 | {"model_type": "lfm2"},
    _USUAL | _MAMBA | {"model_type": "granitemoehybrid", "position_embedding_type": "nope", "init_method": "mup"},
    {"model_type": "gemma3", "text_config": _SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
    _USUAL | {"model_type": "gemma3_text", "rope_local_base_freq": 500, "sliding_window_pattern": 3, "rope_theta": 9e4},
    _USUAL | _PHI | {"model_type": "phi3", "rope_scaling": _FACTORS, "original_max_position_embeddings": 512},
    _USUAL | {"model_type": "smollm3", "max_window_layers": 28, "use_sliding_window": True, "sliding_window": 64},
    {"model_type": "qwen3_5", "text_config": _USUAL | _QWEN | {"rope_parameters": _AXES}},
]


@pytest.mark.parametrize("raw", AS_PUBLISHED, ids=lambda raw: raw["model_type"])
def test_a_config_in_its_published_form_means_what_transformers_makes_of_it(raw):
    completed = json.loads(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(raw))).to_json_string(use_diff=False)
    )
    completed = {key: value for key, value in text_model(completed).items() if key != "is_encoder_decoder"}
    assert parse_config(text_model(raw)) == parse_config(completed)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("qwen3.5", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("granite4-h", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("granite4-h", {"mamba_d_head": 8}, "mamba_d_head"),
        ("granite4-h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(tiny, family, change, named):
    with pytest.raises(UserError, match=named):
        parse_config(json.loads((tiny(family) / "config.json").read_text()) | change)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2-relu"])
def test_a_student_of_some_layers_has_those_layers(tiny, family):
    source = locate(tiny(family))
    part = replace(source, layers=(len(load_config(source).layers) - 1,))
    if family.startswith("gemma4"):
        with pytest.raises(UserError, match="none can be left out"):
            load_config(part)
    else:
        assert load_config(part).layers == load_config(source).layers[-1:]
