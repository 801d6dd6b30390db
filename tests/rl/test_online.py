import json
import shutil

import pytest
import torch
from tiny import edit_json, make_model, make_tokenizer, ours, write_rows

import tutelage
from tutelage.methods.ppo import Ppo
from tutelage.rl.policy import flattened
from tutelage.train.run import read_metrics

STAGES = ["ppo", "grpo"]


@pytest.fixture
def watch(monkeypatch):
    """The object and arguments of each call of a method."""

    def arrange(cls, name):
        calls, method = [], getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, **k: calls.append(a) or method(*a, **k))
        return calls

    return arrange


@pytest.mark.parametrize("options", [{"lr": 3e-3}, {"lr": 1e-3, "full": True}], ids=str)
@pytest.mark.parametrize("stage", STAGES)
def test_a_known_reward_rises(rl, stage, options):
    result = rl(stage, steps=40, kl=0.001, **options)
    verdict, metrics = result.verdict, read_metrics(result.out)
    assert (verdict.outcome, result.stopped) == ("better", None)
    assert verdict.reward.model.value > 1.3 * verdict.reward.against.value
    assert verdict.win_rate.model.low > 0.5
    assert metrics[-1]["kl"] > 1
    assert max(line["engine_gap"] for line in metrics) < 0.05  # so the engine has followed the weights
    page = result.report.read_text("utf-8")
    assert all(title in page for title in ("Reward by step", "KL from", "Tokens in an answer", "Step 10:", "Win rate"))


@pytest.mark.parametrize("stage", STAGES)
def test_at_step_zero_kl_is_zero_and_the_ratio_one_whatever_the_models_sampling_settings(rl, tiny, tmp_path, stage):
    start = shutil.copytree(tiny(), tmp_path / "start")
    edit_json(start / "generation_config.json", do_sample=True, top_k=20, top_p=0.5, temperature=0.1)
    out = rl(stage, model=start, temperature=0.6, rollouts="exact", steps=2, ppo_epochs=1, minibatches=1).out
    first = read_metrics(out)[0]
    assert (first["kl"], first["clip_fraction"]) == (0, 0)
    assert first["engine_gap"] < 1e-4


def test_sampled_ids_are_trained_and_only_an_unfinished_answer_is_penalised(rl, watch):
    calls = watch(Ppo, "learn")
    rl("ppo", reward=lambda *_: 0.5, steps=1, max_tokens=100, batch_size=64, unfinished_penalty=None)
    rollouts, end = flattened(calls[0][1]), 2
    assert {rollout.finished for rollout in rollouts} == {True, False}
    for rollout in rollouts:
        tokens, targets = rollout.example.tokens, rollout.example.targets
        assert end in tokens[: targets[0]]
        assert (tokens[-1] == end) if rollout.finished else (len(targets) == 100 and end not in tokens[targets[0] :])
        assert rollout.example.columns["reward"] == [0] * (len(targets) - 1) + [0.5 if rollout.finished else -0.5]


def test_the_kl_coefficient_follows_the_target(rl):
    def coefficients(out, target):
        return [
            line["kl_coefficient"]
            for line in read_metrics(rl("ppo", out, target_kl=target, lr=1e-2, kl=0.01, steps=8).out)
        ]

    assert coefficients("a", 100)[-1] < coefficients("b", 0)[-1] == 0.01 < coefficients("c", 0.01)[-1]


def test_policy_reference_critic_and_reward_model_hold_the_base_once(rl, scorer, watch):
    calls, start = watch(Ppo, "learn"), tutelage.load_reward(scorer.out)
    result = rl("ppo", reward=scorer.out, steps=20, lr=3e-3, kl=0.01, eval_rows=100)
    learner, rollouts = calls[0][0], flattened(calls[0][1])
    models = learner.policy.trainer.model, learner.policy.reference.model, learner.critic.model
    weights = [p for model in models for name, p in model.named_parameters() if "0.mlp.up" in name and "weight" in name]
    assert (len(weights), len(set(map(id, weights)))) == (3, 1)
    expected = start.score_many([(rollout.row.messages, rollout.text) for rollout in rollouts])
    assert [rollout.reward for rollout in rollouts] == pytest.approx(expected, abs=1e-3)
    assert max(abs(value) for rollout in rollouts for value in rollout.example.columns["value"]) > 0.1
    assert result.verdict.outcome == "better"


def test_a_base_model_continues_plain_text_and_its_reward_model_reads_it(rl, tmp_path, watch):
    start = make_model(tmp_path / "start", "gpt2", make_tokenizer(None))
    texts = write_rows(tmp_path / "a.jsonl", [{"chosen": f"Ride {n} on", "rejected": f"Go {n} away"} for n in range(9)])
    scorer, calls = tutelage.reward(texts, model=start, out=tmp_path / "scorer").out, watch(Ppo, "learn")
    out = rl("ppo", model=start, reward=scorer, unfinished_penalty=None, full_critic=True).out
    rollout, llm = flattened(calls[0][1])[0], tutelage.load(out)
    opening = rollout.row.messages[0]["content"]
    assert llm.encoder.tokenizer.decode(rollout.example.tokens[: rollout.example.targets[0]]) == opening
    assert rollout.reward == pytest.approx(tutelage.load_reward(scorer).score("", opening + rollout.text), abs=1e-3)
    assert json.loads((out / "run.json").read_text())["options"]["unfinished_penalty"] == 0
    assert llm.encoder.template is None
    assert llm.complete(opening, seed=0, max_tokens=5)


def test_with_no_steps_a_run_ends_when_held_out_reward_stops_rising(rl, capsys):
    out = rl("grpo", reward=lambda *_: 1.0, steps=None, kl=0).out
    assert [line["step"] for line in read_metrics(out) if "eval_reward" in line] == [1, 11, 21, 31, 41]
    assert {(line["loss"], line["tied"]) for line in read_metrics(out)} == {(0, 1)}
    said = capsys.readouterr().err
    assert said.count("every reward ties") == 1
    assert "That is a budget" in said


def test_a_prompt_with_no_room_to_answer_is_left_out_aloud(rl, tmp_path, capsys):
    rl("grpo", data=write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi"}, {"prompt": "word " * 300}]))
    assert "a.jsonl:2: its" in capsys.readouterr().err


def test_full_tuning_in_bf16_beside_a_reward_model_keeps_exact_master_weights(rl, tiny, scorer):
    out = rl("grpo", reward=scorer.out, full=True, precision="bf16", lr=1e-9, steps=1, eval_rows=0).out
    torch.testing.assert_close(ours(out).embedding.weight, ours(tiny()).embedding.weight, atol=1e-7, rtol=0)


def test_with_one_update_the_critic_learns_what_it_would_with_a_pass_for_old_values(rl, scorer, monkeypatch):
    options = {"reward": scorer.out, "ppo_epochs": 1, "minibatches": 1, "rollouts": "exact", "lr": 3e-3}
    short = read_metrics(rl("ppo", **options).out)
    monkeypatch.setattr("tutelage.options.RlOptions.reuses_answers", True)
    long = read_metrics(rl("ppo", "long", **options).out)
    for name in "value_loss", "value_error", "grad_norm", "kl":
        assert [line[name] for line in short] == pytest.approx([line[name] for line in long], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"full_critic": True}, {"full": True}, {"quant": "int8"}], ids=str)
def test_each_kind_of_critic_starts_from_the_reward_model_in_bf16(rl, scorer, options):
    first = read_metrics(rl("ppo", reward=scorer.out, precision="bf16", steps=1, eval_rows=0, **options).out)[0]
    exact = read_metrics(rl("ppo", "exact", reward=scorer.out, steps=1, eval_rows=0).out)[0]
    assert first["kl"] == 0
    assert first["value_error"] == pytest.approx(exact["value_error"], rel=0.3)
