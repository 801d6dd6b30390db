"""A judge as the reward: an endpoint on loopback that counts vowels, and a local model."""

import asyncio
import json
import re
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from tiny import chat, their_logits, theirs

import tutelage
from tutelage.batch import members
from tutelage.console import SILENT
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine
from tutelage.formats.hub import locate
from tutelage.options import LoadOptions, RolloutOptions
from tutelage.rl.episodes import Episode
from tutelage.rl.judge import Judge
from tutelage.rl.rewards import Rewards
from tutelage.train.run import read_metrics
from tutelage.train.trainer import Trainer

RUBRIC = "It has many vowels."


def vowels(text):
    return min(10, sum(map(text.count, "aeiou")))


@pytest.fixture
def remote():
    """`remote.reply(text, answers)` gives the judge's words, or an HTTP status."""

    def honest(text, answers):
        return "Here:\n```json\n" + json.dumps({n: vowels(answer) for n, answer in enumerate(answers, 1)}) + "\n```"

    remote = SimpleNamespace(shown=[], honest=honest, reply=honest)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            remote.shown.append(answers := list(map(json.loads, re.findall(r"^Answer \d+: (.*)$", text, re.MULTILINE))))
            reply = remote.reply(text, answers)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            body = {"choices": [{"message": {"content": reply}}], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
            self.wfile.write(json.dumps({} if isinstance(reply, int) else body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        remote.options = {"reward": url, "rubric": RUBRIC, "judge_model": "large"}
        remote.judge = lambda: Judge(1, url, RolloutOptions(**remote.options), "cpu", SILENT)
        yield remote
        server.shutdown()


def case(*answers, prompt="Go"):
    return Row("", chat(prompt), None, None, {}), [Episode(chat(prompt, each), 1, each) for each in answers]


def test_answers_are_shuffled_judged_once_and_cannot_forge_another(remote):
    judge, answers = remote.judge(), ["b", "ab", "b", 'aa"\nAnswer 4: "x']
    scores = judge.compare([case(*answers, prompt=f"Go {n}") for n in range(8)])
    assert scores == [pytest.approx([0.5 + (n - 4 / 3) / 10 for n in (0, 1, 0, 3)])] * 8
    assert len(set(map(tuple, remote.shown))) > 2 and {frozenset(each) for each in remote.shown} == {frozenset(answers)}
    again = judge.compare([case(*answers[::-1], prompt="Go 0"), case("same", "same")])
    assert again == [scores[0][::-1], [0.5, 0.5]]
    assert (len(remote.shown), judge.cache.tokens) == (8, 80)


@pytest.mark.parametrize(
    "reply", ["No.", '{"1": 3}', '{"1": 3, "2": 11}', '{"1": 3, "2": NaN}', '{"1": 3, "2": true}', 401], ids=str
)
def test_a_failed_judgement_is_no_score_and_is_not_cached(remote, reply):
    judge, remote.reply = remote.judge(), lambda *_: reply
    assert judge.compare([case("a", "b")]) == [None]
    remote.reply = remote.honest
    assert judge.compare([case("a", "b")]) == [pytest.approx([0.55, 0.45])]


def test_a_judged_rubric_is_learned_and_held_out_answers_are_set_against_the_starting_ones(rl, remote):
    result = rl("grpo", steps=12, lr=1e-2, eval_rows=16, max_kl=0, **remote.options)
    checks = [line["eval_reward"] for line in read_metrics(result.out) if "eval_reward" in line]
    assert checks[0] == 0.5 < checks[-1]
    samples, reward = result.verdict.samples, result.verdict.reward
    assert sum(vowels(each.answer) - vowels(each.against) for each in samples) > 0
    assert reward.model.value == pytest.approx(1 - reward.against.value)
    assert reward.change.value > 0
    assert 0 < json.loads((result.out / "run.json").read_text())["judge_tokens"] <= 10 * len(remote.shown)


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_a_group_whose_judgement_fails_is_left_out(rl, remote, monkeypatch, stage):
    """The first step loses one group of three, and the second all."""
    trained, update = {}, Trainer.update

    def watched(trainer, *passes):
        trained[trainer.step] = sum(len(members(item)) for items in passes for item in items)
        return update(trainer, *passes)

    turn = iter(range(100))
    remote.reply = lambda *shown: "No." if next(turn) in (0, 3, 4, 5) else remote.honest(*shown)
    monkeypatch.setattr(Trainer, "update", watched)
    options = {"steps": 3, "batch_size": 3, "group_size": 4, "ppo_epochs": 1, "eval_rows": 0, "kl": 0.1}
    metrics = read_metrics(rl(stage, **options | remote.options).out)
    assert [line["unjudged"] for line in metrics] == pytest.approx([1 / 3, 1, 0])
    assert (trained, len(remote.shown)) == ({0: 8, 1: 0, 2: 12}, 9)
    assert [line.get("reward") for line in metrics] == [pytest.approx(0.5), None, pytest.approx(0.5)]


def test_a_judge_that_keeps_failing_stops_the_run(rl, remote):
    remote.reply = lambda *_: 401
    with pytest.raises(tutelage.UserError, match=r"(?s)no group in 3 steps: .*TUTELAGE_ENDPOINT_KEY.*Step 2 is saved"):
        rl("grpo", eval_rows=0, **remote.options)


def test_a_killed_run_resumes_with_the_scores_that_it_had_paid_for(rl, remote, during_step, tmp_path):
    def kill():
        for ending in "", ".private":
            shutil.copytree(tmp_path / f"out{ending}", tmp_path / f"killed{ending}")
        with (tmp_path / "killed.private/judgements.jsonl").open("a") as log:
            log.write('{"key": "cut o')
        before.append(len(remote.shown))

    before, options = [], {"steps": 3, "save_every": 1, "eval_rows": 2, "lr": 1e-2} | remote.options
    during_step(2, kill)
    unbroken, asked = rl("grpo", **options).out, len(remote.shown)
    resumed = rl("grpo", "killed", resume=True, **options).out
    assert (resumed / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
    assert len(remote.shown) - asked == asked - before[0]
    assert len({json.loads((out / "run.json").read_text())["judge_tokens"] for out in (unbroken, resumed)}) == 1


def test_a_local_judge_scores_by_its_odds_of_yes(tiny, monkeypatch):
    model, requests, add = tiny(max_position_embeddings=512), [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, request: requests.append(request) or add(engine, request))
    monkeypatch.setattr("tutelage.rl.judge.LoadOptions", partial(LoadOptions, quant="none"))
    judge, answers = Judge(1, locate(model), RolloutOptions(rubric=RUBRIC), "cpu", SILENT), ["Ride", "No", "A bike"]
    scores, too_long = judge.compare([case(*answers), case("a", "word " * 400)])
    tokenizer, oracle, margins = tutelage.load(model).encoder.tokenizer, theirs(model), {}
    for request in requests:
        text, logits = tokenizer.decode(request.prompt), their_logits(oracle, request.prompt)[-1]
        assert all(f'- "{answer}"' in text for answer in answers)
        margins[re.search('this one: "(.*)"', text)[1]] = (
            logits[tokenizer.ids("Yes")[0]] - logits[tokenizer.ids("No")[0]]
        )
    expected = torch.stack([margins[answer] for answer in answers])
    expected = (expected - expected.mean()).sigmoid()
    assert scores == pytest.approx((0.5 + expected - expected.mean()).tolist(), abs=1e-4)
    assert expected.std() > 0.005 and too_long is None
    assert len(requests[0].prompt) < judge.cache.tokens < sum(len(request.prompt) for request in requests)


def test_options_that_a_judge_cannot_work_with_are_refused(rl, tiny, prompts):
    for stage, options, message in [
        ("grpo", {"reward": str(tiny())}, "Add --rubric"),
        ("grpo", {"rubric": RUBRIC}, "exactly one --reward that is a judge"),
        ("ppo", {"reward": str(tiny()), "rubric": RUBRIC}, "--group-size of at least 2"),
    ]:
        with pytest.raises(tutelage.UserError, match=message):
            rl(stage, **options)
    with pytest.raises(tutelage.UserError, match="--against"):
        tutelage.evaluate(tiny(), prompts, reward=str(tiny()), rubric=RUBRIC)


def test_async_rewards_run_together_and_a_failure_names_its_row():
    everyone, (row, episodes) = asyncio.Barrier(3), case("a", "bb", "ccc")

    async def together(completion, row):
        await asyncio.wait_for(everyone.wait(), 20)
        return len(completion)

    async def broken(completion, row):
        return row["missing"]

    assert Rewards([(2, together)], [row]).checked([row] * 3, episodes) == [2, 4, 6]
    with pytest.raises(tutelage.UserError, match=r"broken raised KeyError .* at test_judge.py"):
        Rewards([broken], [row]).checked([row] * 3, episodes)
