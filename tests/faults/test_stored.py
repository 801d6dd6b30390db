"""Version 1 of what a run stores, spelled out. What users have on their disks must keep opening."""

import hashlib
import json
from itertools import product

import pytest
from safetensors.torch import load_file, save_file

from tutelage.evals.report import EvalReport

MATRICES = "mixer.q", "mixer.k", "mixer.v", "mixer.out", "mlp.gate", "mlp.up", "mlp.down"
LORA = [f"layers.{layer}.{matrix}.{part}" for layer, matrix, part in product("01", MATRICES, "ab")]
COUNTERS = "step", "skipped", "best_step", "best_loss", "evaluations_since_best"
OPTIONS = "model", "steps", "batch_size", "lr", "seed", "lora_rank", "full", "quant", "precision", "max_length"


def trainer(weights, prefix=""):
    names = product(("weights", "adam_mean", "adam_square", "adam_steps"), weights)
    return [f"{prefix}{kind}/{name}" for kind, name in (*names, *product(["counters"], COUNTERS))]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("stage", "names"),
    [("sft", trainer(LORA)), ("ppo", [*trainer(LORA), *trainer([*LORA, "score.weight"], "critic/"), "kl_coefficient"])],
    ids=["sft", "ppo"],
)
def test_a_folder_with_only_what_version_1_requires_resumes(train, tiny, tmp_path, capsys, stage, names):
    whole, old = train(stage, tmp_path / "whole", keep=2).out, tmp_path / "old"
    (old / "checkpoints").mkdir(parents=True)
    state = load_file(whole / (first := "checkpoints/step-00000001.safetensors"))
    save_file({name: state[name] for name in names}, old / first, {"format_version": "1"})
    (old / "metrics.jsonl").write_text('{"step": 1, "loss": 5.0, "tokens": 9, "seconds": 0.1}\n')
    now = json.loads((whole / "run.json").read_text())
    record = {"made_by": "tutelage", "format_version": 1, "stage": stage, "finished": False, "eval_data": {}}
    record |= {"data": {name: sha256(tmp_path / name) for name in now["data"]}}
    record |= {"models": {str(tiny()): sha256(tiny() / "model.safetensors")}}
    (old / "run.json").write_text(json.dumps(record | {"options": {name: now["options"][name] for name in OPTIONS}}))

    train(stage, old, resume=True)
    assert "Resuming after step 1." in capsys.readouterr().err
    assert sha256(old / "model.safetensors") == sha256(whole / "model.safetensors")


def test_a_stored_verdict_is_shown_again():
    def estimate(value):
        return {"value": value, "low": value - 0.1, "high": value + 0.1}

    stored = {"outcome": "better", "model": "new", "against": "old", "quant": "int8", "rows": 5, "trained_loss": 2.0}
    stored |= {"samples": [{"prompt": "Colour?", "expected": "red", "answer": "red", "against": "no"}], "exact": None}
    stored |= {"loss": {"model": estimate(2), "against": estimate(3), "change": estimate(-1)}, "drift": estimate(0.2)}
    assert str(EvalReport.from_json(stored)).startswith("new is better than old")
