"""Each loss against values worked by hand, and the objective that a command trains on against TRL's trainer."""

import math
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from tiny import CHATML, chat, make_model, make_tokenizer, ours, their_logits, theirs, write_rows
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tutelage
from tutelage.batch import Example, pack
from tutelage.distributed.placement import Placement
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.kto import with_z
from tutelage.rl.losses import gae, kl_penalty, policy_loss, standardised, value_loss
from tutelage.train.logprobs import target_logprobs
from tutelage.train.preferences import ranking_loss, with_reference
from tutelage.train.run import read_metrics
from tutelage.train.trainer import Trainer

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


@pytest.fixture
def objective_of(models, tmp_path):
    """What a command gives its trainer, so that the test also covers how its options and terms are put together."""

    def start(stage, records, **options):
        data = write_rows(tmp_path / "rows.jsonl", records)
        with patch.object(Trainer, "update", autospec=True, side_effect=EOFError) as update, pytest.raises(EOFError):
            getattr(tutelage, stage)(data, model=models[0], out=tmp_path / stage, precision="fp32", **options)
        return update.call_args.args[0].objective

    return start


def mean(objective, *arguments):
    total, count = objective(*arguments)
    return total.item() / count


PAIRS = [{"prompt": chat(q), "chosen": chat(q, a)[1:], "rejected": chat(q, b)[1:]} for q, a, b in ROWS]


def test_dpo_matches_trl(models, objective_of, tmp_path):
    encoder = load_encoder(locate(models[0]))
    rows = [tuple(encoder.continuation(chat(q), answer) for answer in answers) for q, *answers in ROWS]
    batch = pack(with_reference(Placement(ours(models[1])), rows, [[0, 1]]))
    expected = trl_loss(
        trl_trainer("DPO", models[0], PAIRS, tmp_path, trainer={"ref_model": theirs(models[1])}, beta=0.5)
    )
    assert abs(expected - math.log(2)) > 0.01
    assert mean(objective_of("dpo", PAIRS, beta=0.5), ours(models[0]), batch) == pytest.approx(expected, abs=1e-4)


def test_kto_matches_trl_whether_or_not_z_is_floored(models, objective_of, tmp_path):
    encoder, zs = load_encoder(locate(models[0])), []
    records = [{"prompt": chat(q), "completion": chat(q, a)[1:], "label": q == "Hi"} for q, a, _ in ROWS]
    rows = []
    for (question, answer, _), (_, other, _) in zip(ROWS, ROWS[::-1], strict=True):
        columns = {"sign": [1], "weight": [1.5]} if question == "Hi" else {"sign": [-1], "weight": [0.75]}
        own, wrong = (encoder.continuation(chat(question), text) for text in (answer, other))
        rows.append((own.with_columns(**columns), wrong))
    settings = {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.75, "per_device_train_batch_size": 2}
    objective = objective_of("kto", records, beta=0.5)
    for policy, reference in models, models[::-1]:
        batch = pack(with_z(Placement(ours(policy)), with_reference(Placement(ours(reference)), rows, [[0, 1]])))
        expected = trl_trainer("KTO", policy, records, tmp_path, trainer={"ref_model": theirs(reference)}, **settings)
        assert mean(objective, ours(policy), batch) == pytest.approx(trl_loss(expected), abs=1e-4)
        zs.append(batch.column("z")[0])
    assert min(zs) == 0 < max(zs)


def test_the_reward_loss_matches_trl(models, objective_of, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(models[0], num_labels=1)
    model.save_pretrained(tmp_path)
    encoder = load_encoder(locate(models[0]))
    batch = pack([tuple(Example.at_end(encoder.whole(chat(q), a)) for a in answers) for q, *answers in ROWS])
    expected = trl_loss(trl_trainer("Reward", models[0], PAIRS, tmp_path / "trl", model=model))
    assert mean(objective_of("reward", PAIRS), ours(tmp_path), batch) == pytest.approx(expected, abs=1e-4)


def test_grpos_advantages_and_loss_match_trl_on_its_own_rollouts(models, objective_of, tmp_path):
    rewards = [0.0, 1.0, 3.0, 0.5]
    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 6, "temperature": 0.7}
    settings |= {"beta": 0.3, "epsilon": 0.1}
    functions = {"reward_funcs": lambda **_: rewards}
    trainer = trl_trainer("GRPO", models[0], [{"prompt": chat("Hi")}], tmp_path, trainer=functions, **settings)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": chat("Hi")} for _ in rewards])
    assert standardised(rewards) == pytest.approx(inputs["advantages"].numpy(), abs=1e-3)

    mask, torch_random = inputs["completion_mask"].bool(), torch.Generator().manual_seed(0)
    prompt = inputs["prompt_ids"][0].tolist()
    rows = [prompt + ids[kept].tolist() for ids, kept in zip(inputs["completion_ids"], mask, strict=True)]
    batch = pack([Example(row, [*range(len(prompt), len(row))]) for row in rows])
    new = target_logprobs(ours(models[0]), batch, 0.7)
    old, reference = new.detach() + 0.3 * torch.randn(2, len(new), generator=torch_random)
    inputs = deepcopy(inputs)
    for name, values in ("old_per_token_logps", old), ("ref_per_token_logps", reference):
        inputs[name] = torch.zeros(mask.shape).masked_scatter(mask, values)
    trainer.args.use_bias_correction_kl = False  # the paper's estimator
    advantage = inputs["advantages"][:, None].expand_as(mask)[mask]
    columns = {"old": old, "engine": old, "reference": reference, "advantage": advantage}
    examples = [
        example.with_columns(**{name: batch.by_example(values)[at].tolist() for name, values in columns.items()})
        for at, example in enumerate(batch.examples)
    ]
    options = {"reward": "number", "kl": 0.3, "clip": 0.1, "temperature": 0.7, "max_tokens": 2, "rollouts": "exact"}
    objective = objective_of("grpo", [{"prompt": "Hi", "answer": "1"}], **options)
    expected = trainer._compute_loss(trainer.model, inputs).item()
    assert mean(objective, ours(models[0]), pack(examples)) == pytest.approx(expected, abs=1e-4)


def test_ppos_rewards_and_advantages_are_those_of_instructgpt(rl, tiny):
    """The second step, in which the policy has left the reference and the critic's values are no longer 0."""
    options = {"steps": 2, "lr": 1e-2, "kl": 0.5, "target_kl": 0, "gae_lambda": 0.7, "temperature": 0.8, "max_kl": 0}
    options |= {"reward": lambda *_: 2.0, "batch_size": 4, "minibatches": 1, "eval_rows": 0}
    with patch.object(Trainer, "update", autospec=True, side_effect=Trainer.update) as update:
        rl("ppo", **options)
    examples, start, advantages = pack(update.call_args.args[1]).examples, theirs(tiny()), []
    for example in examples:
        tokens, targets = torch.tensor(example.tokens), torch.tensor(example.targets)
        reference = (their_logits(start, example.tokens) / 0.8).log_softmax(-1)[targets - 1, tokens[targets]]
        old, values = (np.array(example.columns[name]) for name in ("old", "value"))
        assert min(np.abs(old - reference.numpy()).max(), np.abs(values).max()) > 0.01
        rewards = -0.5 * (old - reference.numpy())
        rewards[-1] += 2.0
        errors = rewards + np.append(values[1:], 0) - values
        advantages += [errors[t:] @ 0.7 ** np.arange(len(errors) - t) for t in range(len(errors))]
    found = [advantage for example in examples for advantage in example.columns["advantage"]]
    assert found == pytest.approx((advantages - np.mean(advantages)) / np.std(advantages, ddof=1), abs=2e-3)


def test_ppos_critic_learns_the_old_value_plus_the_advantage(rl):
    """With one update a step, the critic's values are the old ones, so its loss is half the squared advantage."""
    metrics = read_metrics(rl("ppo", steps=2, lr=1e-2, ppo_epochs=1, minibatches=1, batch_size=4, eval_rows=0).out)
    assert metrics[1]["value_loss"] == pytest.approx(metrics[1]["value_error"] ** 2 / 2, rel=1e-4)
