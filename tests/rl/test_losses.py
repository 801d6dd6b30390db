"""Each loss against values worked by hand, and against TRL's trainer on the same model and rows."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from tiny import CHATML, chat, make_model, make_tokenizer, ours, theirs
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tutelage.batch import Example, pack
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.dpo import dpo_loss
from tutelage.methods.kto import kto_loss, with_z
from tutelage.methods.reward import reward_loss
from tutelage.rl.losses import gae, kl_penalty, policy_loss, standardised, value_loss
from tutelage.train.logprobs import target_logprobs
from tutelage.train.preferences import ranking_loss, with_reference

ROWS = [("Where is my bike?", "At the dock.", "Who knows, really"), ("Hi", "Hello there", "No")]


def test_gae_by_hand_and_by_its_definition():
    assert gae([0, 0, 1], [0.5, 0.25, 0.75], lam=0.5).tolist() == [0.0625, 0.625, 0.25]
    rewards, values = np.random.default_rng(0).normal(size=(2, 9))
    errors = rewards + np.append(values[1:], 0) - values
    assert gae(rewards, values, 0.9) == pytest.approx([errors[t:] @ 0.9 ** np.arange(9 - t) for t in range(9)])
    assert gae(rewards, values, 1) + values == pytest.approx(rewards[::-1].cumsum()[::-1])


def test_the_policy_loss_is_clipped_only_on_the_side_that_would_gain():
    new, zero = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_(), torch.zeros(4)
    loss = policy_loss(new, zero, zero, torch.tensor([1.0, -1, 1, -1]), clip=0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert torch.autograd.grad(loss.sum(), new)[0].tolist() == pytest.approx([0, 1.5, -0.5, 0])


def test_the_engines_error_weighs_a_token_at_most_twice():
    engine, zero = -torch.tensor([0.5, 1.5, 5]).log(), torch.zeros(3)
    assert policy_loss(zero, zero, engine, torch.ones(3), 0.2).tolist() == pytest.approx([-0.5, -1.5, -2])


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = value_loss(torch.tensor([0.1, 0.9, -1]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert loss.tolist() == pytest.approx([0.405, 0.32, 2])


def test_the_kl_penalty_is_never_negative_and_averages_to_the_kl():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.1, 0.3, 0.6])
    assert (kl_penalty(p.log(), q.log()) >= 0).all()
    assert (p @ kl_penalty(p.log(), q.log())).item() == pytest.approx((p @ (p / q).log()).item())


def test_tied_rewards_have_no_advantage_and_scale_makes_no_difference():
    assert standardised([0.1] * 7).tolist() == [0] * 7
    assert standardised([1e-6, 2e-6, 3e-6]) == pytest.approx([-1, 0, 1], abs=1e-3)


def test_a_ranking_is_the_mean_of_its_pairs():
    batch = pack([(Example([1, 2], [1]),) * 3])
    loss, count = ranking_loss(torch.tensor([2.0, 0, 1]), batch)
    assert (loss.item(), count) == pytest.approx((sum(math.log1p(math.exp(-gap)) for gap in (2, 1, -1)) / 3, 1))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A policy and a reference. The template ends at the end token, because TRL would also train a line break."""
    tokenizer = make_tokenizer(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    tokenizer.pad_token = "<|endoftext|>"
    folders = tmp_path_factory.mktemp("policy"), tmp_path_factory.mktemp("reference")
    return make_model(folders[0], tokenizer=tokenizer), make_model(folders[1], tokenizer=tokenizer, rms_norm_eps=3e-3)


def trl_trainer(name, folder, records, out, *, model=None, trainer=None, **settings):
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{name}Config")(str(out), **usual | settings)
    dataset, tokenizer = Dataset.from_list(records), AutoTokenizer.from_pretrained(folder)
    return getattr(trl, f"{name}Trainer")(
        model or theirs(folder), args=config, train_dataset=dataset, processing_class=tokenizer, **trainer or {}
    )


def trl_loss(trainer):
    return trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))).item()


def mean(objective, *arguments):
    total, count = objective(*arguments)
    return total.item() / count


PAIRS = [{"prompt": chat(q), "chosen": chat(q, a)[1:], "rejected": chat(q, b)[1:]} for q, a, b in ROWS]


def test_dpo_matches_trl(models, tmp_path):
    encoder = load_encoder(locate(models[0]))
    rows = [tuple(encoder.continuation(chat(q), answer) for answer in answers) for q, *answers in ROWS]
    batch = pack(with_reference(ours(models[1]), rows, [[0, 1]]))
    expected = trl_loss(
        trl_trainer("DPO", models[0], PAIRS, tmp_path, trainer={"ref_model": theirs(models[1])}, beta=0.5)
    )
    assert abs(expected - math.log(2)) > 0.01
    assert mean(dpo_loss, ours(models[0]), batch, 0.5) == pytest.approx(expected, abs=1e-4)


def test_kto_matches_trl_whether_or_not_z_is_floored(models, tmp_path):
    encoder, zs = load_encoder(locate(models[0])), []
    records = [{"prompt": chat(q), "completion": chat(q, a)[1:], "label": q == "Hi"} for q, a, _ in ROWS]
    rows = []
    for (question, answer, _), (_, other, _) in zip(ROWS, ROWS[::-1], strict=True):
        columns = {"sign": [1], "weight": [1.5]} if question == "Hi" else {"sign": [-1], "weight": [0.75]}
        own, wrong = (encoder.continuation(chat(question), text) for text in (answer, other))
        rows.append((own.with_columns(**columns), wrong))
    settings = {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.75, "per_device_train_batch_size": 2}
    for policy, reference in models, models[::-1]:
        batch = pack(with_z(ours(policy), with_reference(ours(reference), rows, [[0, 1]])))
        expected = trl_trainer("KTO", policy, records, tmp_path, trainer={"ref_model": theirs(reference)}, **settings)
        assert mean(kto_loss, ours(policy), batch, 0.5) == pytest.approx(trl_loss(expected), abs=1e-4)
        zs.append(batch.column("z")[0])
    assert min(zs) == 0 < max(zs)


def test_the_reward_loss_matches_trl(models, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(models[0], num_labels=1)
    model.save_pretrained(tmp_path)
    encoder = load_encoder(locate(models[0]))
    batch = pack([tuple(Example.at_end(encoder.whole(chat(q), a)) for a in answers) for q, *answers in ROWS])
    expected = trl_loss(trl_trainer("Reward", models[0], PAIRS, tmp_path / "trl", model=model))
    assert mean(reward_loss, ours(tmp_path), batch) == pytest.approx(expected, abs=1e-4)


def test_grpos_advantages_and_loss_match_trl_on_its_own_rollouts(models, tmp_path):
    rewards = [0.0, 1.0, 3.0, 0.5]
    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 6, "temperature": 0.7}
    functions = {"reward_funcs": lambda **_: rewards}
    trainer = trl_trainer(
        "GRPO", models[0], [{"prompt": chat("Hi")}], tmp_path, trainer=functions, beta=0.3, **settings
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": chat("Hi")} for _ in rewards])
    assert standardised(rewards) == pytest.approx(inputs["advantages"].numpy(), abs=1e-3)

    mask, torch_random = inputs["completion_mask"].bool(), torch.Generator().manual_seed(0)
    prompt = inputs["prompt_ids"][0].tolist()
    rows = [prompt + ids[kept].tolist() for ids, kept in zip(inputs["completion_ids"], mask, strict=True)]
    new = target_logprobs(ours(models[0]), pack([Example(row, [*range(len(prompt), len(row))]) for row in rows]), 0.7)
    old, reference = new.detach() + 0.3 * torch.randn(2, len(new), generator=torch_random)
    inputs = deepcopy(inputs)
    for name, values in ("old_per_token_logps", old), ("ref_per_token_logps", reference):
        inputs[name] = torch.zeros(mask.shape).masked_scatter(mask, values)
    trainer.args.use_bias_correction_kl = False  # the paper's estimator
    advantage = inputs["advantages"][:, None].expand_as(mask)[mask]
    loss = policy_loss(new, old, old, advantage, 0.2) + 0.3 * kl_penalty(new, reference)
    assert loss.mean().item() == pytest.approx(trainer._compute_loss(trainer.model, inputs).item(), abs=1e-4)
