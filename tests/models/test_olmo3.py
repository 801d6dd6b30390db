"""OLMo 3, against transformers, PEFT and llama.cpp."""

import json

import pytest
import transformers
from family_checks import assert_goes_through_everything, assert_llama_cpp_agrees
from tiny import ALIGNED, make_model

import tutelage
from tutelage.distributed.tensor import check_divisible
from tutelage.formats.hf_config import parse_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": YARN | {"rope_theta": 500.0},
}
SHAPE = {"sliding_window": 21, "layer_types": list(ROPES), "rope_parameters": ROPES}


@pytest.mark.parametrize("changes", [{"attention_bias": True}, ALIGNED], ids=["odd", "aligned"])
def test_it_goes_through_everything(colours, tmp_path, changes):
    assert_goes_through_everything(make_model(tmp_path / "start", "olmo3", **SHAPE, **changes), colours, tmp_path)


def test_llama_cpp_gives_our_logits(tmp_path):
    assert_llama_cpp_agrees(make_model(tmp_path / "start", "olmo3", **SHAPE), tmp_path)


def test_the_config_of_transformers_4_means_what_transformers_makes_of_it():
    raw = {"model_type": "olmo3", "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 8, "vocab_size": 99}
    raw |= {"num_attention_heads": 4, "max_position_embeddings": 256, "rope_theta": 500_000, "rope_scaling": YARN}
    config, completed = parse_config(raw), json.loads(transformers.AutoConfig.for_model(**raw).to_json_string())
    assert config == parse_config(completed)
    assert [(mixer.window, bool(mixer.rope.scaling)) for mixer in config.attentions[2:4]] == [
        (4096, False),
        (None, True),
    ]
    with pytest.raises(tutelage.UserError, match="norm that spans all heads"):
        check_divisible(config, 2)


def test_what_llama_cpp_lacks_is_refused_by_name(tmp_path):
    ropes = ROPES | {"sliding_attention": {"rope_type": "default", "rope_theta": 90.0}}
    start = make_model(tmp_path / "start", "olmo3", **SHAPE | {"rope_parameters": ropes}, tie_word_embeddings=True)
    with pytest.raises(tutelage.UserError, match="tied to the embedding or a rope_theta for each"):
        tutelage.export(start, gguf=tmp_path / "model.gguf")
