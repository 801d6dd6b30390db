import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, INSTRUCT, edit_json, our_logits, ours, random_tokens, their_logits, theirs

from tutelage.errors import UserError
from tutelage.formats.hf_model import save_model
from tutelage.formats.hub import locate

TOKENS = random_tokens(40)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_our_shards(tiny, family, tmp_path):
    model = ours(tiny(family))
    save_model(tmp_path, model, json.loads((tiny(family) / "config.json").read_text()), shard_bytes=100_000)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 1
    assert torch.equal(their_logits(theirs(tmp_path), TOKENS), their_logits(theirs(tiny(family)), TOKENS))


def test_we_load_the_shards_of_transformers(tiny, tmp_path):
    theirs(tiny()).save_pretrained(tmp_path, max_shard_size="100KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(our_logits(ours(tmp_path), TOKENS), our_logits(ours(tiny()), TOKENS))


def test_rotary_settings_as_transformers_4_wrote_them(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama3"), tmp_path / "model")
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert torch.equal(our_logits(ours(folder), TOKENS), our_logits(ours(tiny("llama3")), TOKENS))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"intermediate_size": 100}, "gate_proj"),
    ],
)
def test_what_we_lack_is_refused_by_name(copy, change, named):
    edit_json(copy / "config.json", **change)
    with pytest.raises(UserError, match=named):
        ours(copy)


def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_says_tied(copy):
    weights = load_file(copy / "model.safetensors")
    tied = our_logits(ours(copy), TOKENS)
    save_file(weights | {"lm_head.weight": 2 * weights["model.embed_tokens.weight"]}, copy / "model.safetensors")
    torch.testing.assert_close(our_logits(ours(copy), TOKENS), 2 * tied)


def test_a_pickle_is_never_loaded(copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled"):
        ours(copy)


def test_cut_off_weights_are_named(copy):
    os.truncate(copy / "model.safetensors", 50_000)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged or cut off"):
        ours(copy)


def inspect_with(data, model, **environment):
    command = [sys.executable, "-m", "tutelage", "inspect", data, "--model", model]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_offline_mode_uses_the_cache_and_says_when_it_has_no_model(colours):
    locate(INSTRUCT)
    assert inspect_with(colours, INSTRUCT, HF_HUB_OFFLINE="1").returncode == 0
    missing = inspect_with(colours, "nobody/nothing", HF_HUB_OFFLINE="1")
    assert missing.returncode == 1
    assert "is not cached" in missing.stderr
    assert "Traceback" not in missing.stderr


def test_a_mirror_is_asked_with_the_token(colours, tmp_path):
    seen = []

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_TOKEN": "hf_test"}
        result = inspect_with(colours, "acme/gated", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0", **settings)
        mirror.shutdown()
    assert any("acme/gated" in path and token == "Bearer hf_test" for path, token in seen)
    assert "acme/gated is gated" in result.stderr
