"""A PEFT folder given as the model, against PEFT itself."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    CHATML,
    VOCABULARY,
    edit_json,
    make_model,
    make_tokenizer,
    our_logits,
    ours,
    random_tokens,
    their_logits,
    theirs,
    whole,
    write_rows,
)

import tutelage
from tutelage.errors import UserError
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.rl.reward_model import RewardModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied weights
TOKENS = [5, 9, *random_tokens(30)]
QUICK = {"steps": 2, "lr": 1e-2, "precision": "fp32", "eval_rows": 0}
BOTH_ENDS = ["embed_tokens", "lm_head"]


def make_adapter(folder, base, grown=0, **settings):
    """Returns PEFT's model, with every trainable tensor moved off its start."""
    model = base if isinstance(base, torch.nn.Module) else theirs(base)
    torch.manual_seed(0)
    if grown:
        model.resize_token_embeddings(VOCABULARY + grown, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    make_adapter(folder := tmp_path_factory.mktemp("adapter"), tiny())
    return folder


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "copy")


def assert_same_logits(folder, reference, tokens=TOKENS):
    torch.testing.assert_close(our_logits(ours(folder), tokens), their_logits(reference, tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*up_proj": 30, "v_proj": 1}}),
        ("llama", {"use_dora": True, "target_modules": ["k_proj", "down_proj", "embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"modules_to_save": ["embed_tokens"], "grown": 2}),
        ("llama", {"modules_to_save": BOTH_ENDS, "grown": 2}),
        ("llama", {"trainable_token_indices": [9, 5]}),
        ("llama", {"trainable_token_indices": [VOCABULARY + 1, 5], "grown": 2}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}}),
        ("qwen3", {"trainable_token_indices": [9, 5]}),
        ("qwen3", {"target_modules": BOTH_ENDS, "grown": 2}),
        ("llama-biases", {"bias": "all"}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["input_layernorm"]}),
        ("phi3", {}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "lm_head"]}),
        ("qwen3.5", {}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(tiny, tmp_path, family, settings):
    reference = make_adapter(tmp_path, tiny(family), **settings)
    assert_same_logits(tmp_path, reference, [*TOKENS, VOCABULARY - 1 + settings.get("grown", 0)])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"lora_bias": True}, "lora_bias"),
        ({"use_dora": True}, "q_proj.* do not fit"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/model"}, "base is missing"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused_by_name(copy, change, named):
    edit_json(copy / "adapter_config.json", **change)
    with pytest.raises(UserError, match=named):
        ours(copy)


def test_an_adapter_that_does_not_fit_its_base_is_refused(tiny, copy):
    for base, named in (tiny("qwen3"), "q_proj.* do not fit"), (tiny("gpt2"), "base lacks"), (copy, "no config.json"):
        edit_json(copy / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(UserError, match=named):
            ours(copy)


def test_a_strange_tensor_a_pickle_and_a_token_with_no_row_are_refused(copy):
    weights = load_file(path := copy / "adapter_model.safetensors")
    save_file(weights | {"base_model.model.model.layers.0.mlp.up_proj.lora_E": torch.ones(4)}, path)
    with pytest.raises(UserError, match="lora_E"):
        ours(copy)
    (tokenizer := make_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(copy)
    with pytest.raises(UserError, match=f"new token {VOCABULARY}"):
        ours(copy)
    path.rename(copy / "adapter_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        ours(copy)


def test_an_adapter_has_its_own_template_or_else_its_bases(copy):
    assert load_encoder(locate(copy)).template == CHATML
    make_tokenizer(own := CHATML.replace("\n", ": ")).save_pretrained(copy, save_jinja_files=False)
    assert load_encoder(locate(copy)).template == own


def test_the_identity_covers_adapter_and_base(tiny, copy, tmp_path):
    edit_json(copy / "adapter_config.json", base_model_name_or_path=str(shutil.copytree(tiny(), tmp_path / "base")))
    seen = [locate(tmp_path / "base").identity(), locate(copy).identity()]
    edit_json(copy / "adapter_config.json", lora_alpha=7)
    seen.append(locate(copy).identity())
    for path in copy / "adapter_model.safetensors", tmp_path / "base/model.safetensors":
        save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
        seen.append(locate(copy).identity())
    assert len(set(seen)) == 5


def test_an_adapter_on_the_hub_takes_the_revision_of_its_base_that_it_names(tiny, adapter, copy, hub):
    def push(folder, repo):
        return hub.push({path.name: path.read_bytes() for path in folder.iterdir()}, repo=repo)

    edit_json(copy / "adapter_config.json", base_model_name_or_path="acme/base", revision=push(tiny(), "acme/base"))
    push(copy, "acme/adapter")
    push(tiny("qwen3"), "acme/base")
    assert torch.equal(our_logits(ours("acme/adapter"), TOKENS), our_logits(ours(adapter), TOKENS))


@pytest.mark.parametrize("start", ["no template", "experts", "quantized"])
def test_a_runs_own_adapter_is_the_runs_model(tiny, colours, tmp_path, start):
    base = tiny("qwen3-moe") if start == "experts" else make_model(tmp_path / "base", "phi3", make_tokenizer(None))
    if start == "quantized":
        tutelage.quantize(tiny(), quant="int8", out=(base := tmp_path / "int8"))
    tuned = tutelage.sft(colours, model=base, out=tmp_path / "out", **QUICK).out
    assert_same_logits(tuned / "adapter", theirs(tuned))
    found, expected = (load_encoder(locate(folder)) for folder in (tuned / "adapter", tuned))
    assert (found.template, found.stop_ids) == (expected.template, expected.stop_ids)


def test_an_adapter_scores_as_a_reward_model(tiny, tmp_path):
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    reference = make_adapter(tmp_path / "theirs", scorer, task_type="SEQ_CLS")
    [score] = RewardModel.load(tmp_path / "theirs").score_tokens([TOKENS])
    assert score == pytest.approx(reference(torch.tensor([TOKENS])).logits.item(), abs=1e-4)

    pairs = [{"prompt": f"Order {number}", "chosen": "red", "rejected": "no"} for number in range(8)]
    tuned = tutelage.reward(
        write_rows(tmp_path / "pairs.jsonl", pairs), model=tiny(), out=tmp_path / "own", **QUICK
    ).out
    found, expected = (RewardModel.load(folder).score("Order 1", "red") for folder in (tuned / "adapter", tuned))
    assert found == pytest.approx(expected, abs=1e-4)


def test_commands_take_an_adapter_as_they_take_its_merged_model(tiny, colours, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    make_adapter(adapter, tiny()).merge_and_unload().save_pretrained(merged)
    make_tokenizer().save_pretrained(merged)
    found, expected = (tutelage.load(each, quant="none").engine.score([whole(TOKENS)]) for each in (adapter, merged))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    still = QUICK | {"lr": 1e-9}
    assert_same_logits(tutelage.sft(colours, model=adapter, out=tmp_path / "sft", **still).out, theirs(merged))
    assert not (tmp_path / "sft/adapter").exists()  # PEFT would apply it without the first one
    tutelage.distill(colours, model=tiny(), teacher=str(adapter), out=tmp_path / "distilled", **QUICK)
    tutelage.quantize(adapter, quant="int8", out=tmp_path / "int8")
    exact = their_logits(theirs(merged), TOKENS)
    assert (our_logits(ours(tmp_path / "int8"), TOKENS) - exact).abs().mean() < 0.05 * exact.std()
    assert tutelage.export(adapter, gguf=tmp_path / "model.gguf").is_file()
