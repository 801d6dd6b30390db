"""Episodes with tools. A scripted sampler makes a random model call them, and its probabilities stay the model's."""

import asyncio
import json
import runpy
import shutil
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from dialects import DIALECTS, encoder_of, model_of
from tiny import chat, their_logits, theirs, write_rows

import tutelage
from tutelage.batch import members
from tutelage.cli import main
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine
from tutelage.engine.sampling import Sampler, SamplingParams, log_probabilities
from tutelage.options import ToolOptions
from tutelage.rl.episodes import Call, Episode
from tutelage.rl.play import Player, play
from tutelage.rl.toolbox import Toolbox
from tutelage.train.run import read_metrics
from tutelage.train.trainer import Trainer

EXAMPLE = Path(__file__).parents[2] / "examples/parcels"
QUICK = {"precision": "fp32", "batch_size": 2, "group_size": 2, "max_tokens": 200, "eval_rows": 0}


def double(n: int) -> int:
    return 2 * n


class Tally:
    def __init__(self, row):
        self.total = row.get("number", 0)

    def add(self, n: int) -> int:
        self.total += n
        return self.total


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Told not to think, its template ends a prompt with an empty thought, and drops that from earlier turns."""
    return model_of("qwen3", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def llm(qwen):
    return tutelage.load(qwen, thinking="off")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(encoder, *turns):
    """A sampler that writes these turns. Each ~ is a letter that it draws, which no tokenizer would spell that way."""
    letters, [end] = encoder.tokenizer.ids("q z x j".replace(" ", "\n"))[::2], encoder.tokenizer.ids("<|im_end|>")
    tokens = []
    for turn in turns:
        for part in turn.split("~"):
            tokens += [*encoder.tokenizer.ids(part), None]
        tokens[-1] = end

    class Scripted(Sampler):
        def __call__(self, logits):
            token = tokens[len(self.logprobs) % len(tokens)]
            token = letters[self._random.integers(len(letters))] if token is None else token
            self.logprobs.append(log_probabilities(logits, token, 0)[0])
            return token

    return Scripted


def player(llm, tools, *turns, record=None, **options):
    toolbox = Toolbox(ToolOptions(tools=tools, **options))
    row = Row("a.csv:2", chat("Go"), toolbox.schemas, None, record or {})
    sampler = script(llm.encoder, *turns)(SamplingParams(seed=0))
    return Player(row, llm.encoder.prompt(row.messages, row.tools), llm.encoder, sampler, 200, toolbox)


def played(llm, *arguments, max_length=None, **options):
    play(llm.engine, [own := player(llm, *arguments, **options)], max_length)
    return own


@pytest.fixture
def acts(llm, monkeypatch):
    """Has every episode of every command follow a script."""

    def arrange(*turns):
        for module in "rollouts", "agent":
            monkeypatch.setattr(f"tutelage.rl.{module}.Sampler", script(llm.encoder, *turns))

    return arrange


def test_the_trained_tokens_and_logprobs_are_the_engines_though_the_template_rewrites_turns(
    qwen, llm, prompts, acts, tmp_path, monkeypatch
):
    acts("the~" + call("double", n=2), "~~" + call("double", n=4), "It is 8~")
    turns, trained, episodes, step, update = {}, [], [], Engine.step, Trainer.update

    def watched(engine):
        for output in (outputs := step(engine)):
            turns.setdefault(output.request, []).append(output.token)
        return outputs

    def reward(episode, row):
        episodes.append(episode)
        return len(episodes)

    monkeypatch.setattr(Engine, "step", watched)
    monkeypatch.setattr(Trainer, "update", lambda own, items: trained.extend(items) or update(own, items))
    options = {"tools": double, "reward": reward, "rollouts": "exact", "thinking": "off", "steps": 1}
    out = tutelage.grpo(prompts, model=qwen, out=tmp_path / "out", **QUICK | options).out

    examples, oracle = [example for item in trained for example in members(item)], theirs(qwen)
    assert len(examples) == 4
    for example in examples:
        tokens, targets = torch.tensor(example.tokens), torch.tensor(example.targets)
        own = [request for request in turns if request.sampler.logprobs is example.columns["engine"]]
        seen = [(example.tokens[: run.start], example.tokens[run.start : run.stop]) for run in example.runs]
        assert seen == [(request.prompt, turns[request]) for request in own] and len(seen) == 3
        expected = their_logits(oracle, example.tokens).log_softmax(-1)[targets - 1, tokens[targets]]
        assert example.columns["engine"] == pytest.approx(expected.tolist(), abs=1e-4)
        for earlier, later in pairwise(own):  # all but a page that was not yet full
            assert later.cached_tokens >= len(earlier.prompt) + len(turns[earlier]) - 16
    [metrics] = read_metrics(out)
    assert (metrics["turns"], metrics["tool_errors"], metrics["finished"]) == (3, 0, 1)
    assert metrics["engine_gap"] < 1e-4 and metrics["grad_norm"] > 0
    again = llm.encoder.prompt_text(episodes[0].messages[:-1], tutelage.tool_schemas(double))
    assert (again.count("<think>"), llm.encoder.tokenizer.decode(examples[0].tokens).count("<think>")) == (1, 3)
    assert episodes[0].calls == [Call("double", {"n": 2}, "4"), Call("double", {"n": 4}, "8")]
    assert episodes[0].messages[1]["tool_calls"][0]["function"] == {"name": "double", "arguments": {"n": 2}}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "ministral", "gemma3", "phi3"])
def test_results_are_given_as_the_template_gives_them_and_stay_text(name, tmp_path):
    encoder, tools = encoder_of(name, tmp_path), tutelage.tool_schemas(double)
    function = {"name": "double", "arguments": {"n": 2}}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "call_0000", "function": function}]}
    markers = DIALECTS[name].special.split()

    def both(text):
        results = [{"role": "tool", "content": text, "tool_call_id": "call_0000", "name": "double"}]
        whole = encoder.prompt([*chat("Go"), turn, *results], tools)
        return whole, encoder.after_calls([*chat("Go"), turn], results, tools, end=-1)

    whole, tail = both("4")
    assert tail[0] in encoder.stop_ids and whole[-len(tail) :] == tail
    assert "double" in encoder.tokenizer.decode(whole[: -len(tail)][-60:])
    special = set(encoder.tokenizer.special.values())
    assert [token for token in both(" ".join(markers))[1] if token in special] == [t for t in tail if t in special]
    unread = encoder.after_calls(chat("Go", "?"), [{"role": "tool", "content": "Error"}], tools, end=-1)
    assert "Error" in encoder.tokenizer.decode(unread)


def test_whatever_goes_wrong_in_a_call_is_told_to_the_model(llm, tmp_path):
    release, cancelled = threading.Event(), threading.Event()

    def fail(how: str):
        raise {"raise": KeyError("lost \ud800"), "exit": SystemExit(3)}[how]

    def hang():
        release.wait()

    async def sleep():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    turns = [call("fail", how="raise") + "\n" + call("fail", how="exit"), call("hang"), call("sleep"), call("nothing")]
    turns += [call("double", n=f"open({str(tmp_path / 'ran')!r}, 'w')"[-20:]), call("double", n=1, m=2)]
    turns += [call("double", n=1).replace("1", "1,"), "Sorry"]
    episode = played(llm, [double, fail, hang, sleep], *turns, tool_timeout=0.2).episode
    release.set()
    expected = "KeyError", "SystemExit: 3", "after 0.2 seconds", "after 0.2 seconds", "The tools are double, fail"
    expected += "n: Input should be a valid integer", "m: Extra inputs", "malformed"
    told = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert [words in text and text.startswith("Error: ") for words, text in zip(expected, told, strict=True)] == [1] * 8
    assert (episode.answer, episode.finished, all(each.failed for each in episode.calls)) == ("Sorry", True, True)
    assert cancelled.wait(10)


def test_a_slow_tool_holds_up_no_other_episode(llm):
    other_is_done = threading.Event()

    def wait():
        return other_is_done.wait(20)

    def finish():
        other_is_done.set()

    slow = player(llm, [wait], call("wait"), "Done")
    quick = player(llm, [double, finish], call("double", n=1), call("double", n=2), call("finish"), "Done")
    play(llm.engine, [slow, quick])
    assert slow.episode.calls[0].result == "true"


def test_an_episode_ends_at_its_turns_and_a_long_result_is_cut_to_fit(llm):
    episode = played(llm, [Tally], call("add", n=1), max_turns=3).episode
    assert ([each.result for each in episode.calls], episode.ending) == (["1", "2", None], "turns")
    assert episode.state.total == 2

    def read():
        return "word " * 100_000

    own = played(llm, [read], call("read"), "Done", max_length=900)
    assert own.episode.finished and own.episode.messages[2]["content"].endswith("[cut]")
    assert 600 < len(own.example.tokens) <= 900
    own = played(llm, [read], call("read"), "Done", max_length=own.example.runs[0].stop + 3)
    assert (own.episode.ending, own.episode.turns, len(own.example.runs)) == ("length", 1, 1)


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_a_killed_run_resumes_exactly_with_state_and_an_async_reward(qwen, prompts, acts, during_step, tmp_path, stage):
    acts("~" + call("add", n=1), "~~~")

    async def reward(episode, row):
        await asyncio.sleep(0)
        assert episode.state.total == row["number"] + 1
        return sum(episode.answer.encode()) / 100

    def run(out, **more):
        options = {"tools": Tally, "reward": reward, "thinking": "off", "steps": 3, "save_every": 1, "lr": 1e-2}
        out = getattr(tutelage, stage)(prompts, model=qwen, out=tmp_path / out, **QUICK | options | more).out
        return [line | {"seconds": 0} for line in read_metrics(out)], (out / "model.safetensors").read_bytes()

    during_step(2, lambda: shutil.copytree(tmp_path / "unbroken", tmp_path / "killed"))  # what a kill would leave
    unbroken = run("unbroken")
    assert len(read_metrics(tmp_path / "killed")) == 1
    assert run("killed", resume=True) == unbroken
    assert unbroken[0][-1]["grad_norm"] > 0


def test_eval_answer_and_chat_run_the_tools_of_a_file(qwen, acts, tmp_path, capsys):
    acts(call("double", n=21), "42")
    (tools := tmp_path / "mine.py").write_text("def double(n: int): return f'<b>{2 * n}'")
    data, usual = write_rows(tmp_path / "a.jsonl", [{"prompt": "Go", "answer": "42"}]), {"thinking": "off"}
    report = tutelage.evaluate(qwen, data, tools=tools, reward="exact", report=tmp_path / "a.html", **usual)
    assert (report.reward.model.value, report.turns.model.value, report.tool_errors.model.value) == (1, 2, 0)
    assert "-&gt; double({&#34;n&#34;: 21})\n&lt;- &lt;b&gt;42\n42" in (tmp_path / "a.html").read_text("utf-8")

    row = json.loads(tutelage.answer(qwen, data, tools=tools, out=tmp_path / "b.jsonl", **usual).read_text())
    assert (row["model_answer"], [each["result"] for each in row["tool_calls"]]) == ("42", ["<b>42"])

    capsys.readouterr()
    main(["chat", str(qwen), "Go", "--tools", str(tools), "--thinking", "off"])
    printed = capsys.readouterr()
    assert printed.out == "42\n" and "<- <b>42" in printed.err


def test_a_chat_keeps_its_state_until_it_starts_again(llm, acts, monkeypatch, capsys):
    from tutelage.cli.terminal import converse

    acts(call("add", n=5), "Done")
    monkeypatch.setattr("tutelage.cli.terminal._lines", lambda: ["Go", "Again", "/new", "Go"])
    converse(llm, None, None, None, ToolOptions(tools=Tally))
    assert [line for line in capsys.readouterr().err.splitlines() if line[:2] == "<-"] == ["<- 5", "<- 10", "<- 5"]


def test_a_file_offers_its_own_public_functions_and_never_a_reward(tmp_path):
    (path := tmp_path / "mine.py").write_text('''
from os import system
from typing import Literal
def find(city: Literal["Oslo", "Rome"], days: int = 1):
    """Finds it.

    Args:
        days: How far ahead.
    """
def _helper(a): ...
def reward(text, row): ...
def strict(episode, row): ...
''')
    days = {"description": "How far ahead.", "type": "integer"}
    properties = {"city": {"enum": ["Oslo", "Rome"], "type": "string"}, "days": days}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "find", "description": "Finds it.", "parameters": parameters}
    assert tutelage.tool_schemas(path) == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a): ...", "the parameter a of f needs a type"),
        ("def f(*a: int): ...", "the parameter a of f needs a type and a name"),
        ("import threading\ndef f(a: threading.Event): ...", "types that JSON can hold"),
        ("def f(): yield 1", "f yields its result"),
        ("A = 1", "found no tool"),
        ("1 / 0", r"raised ZeroDivisionError .* at mine.py:1"),
        ("class A:\n def f(self): ...\nclass B:\n def g(self): ...", "several classes"),
    ],
)
def test_faulty_tools_are_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(tutelage.UserError, match=message):
        tutelage.tool_schemas(tmp_path / "mine.py")


def test_a_class_that_cannot_start_stops_the_run(llm):
    with pytest.raises(tutelage.UserError, match=r"a.csv:2: Tally\(\) raised AttributeError"):
        played(llm, [Tally], "Done", record="no record")
    assert not llm.engine.busy


def test_the_example_needs_both_calls_and_its_files_are_what_its_script_writes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    shop = (names := runpy.run_path(str(EXAMPLE / "make_data.py")))["shop"]
    names["main"](tmp_path)
    texts = {name: (EXAMPLE / f"{name}.jsonl").read_text() for name in ("calls", "train", "test")}
    assert texts == {name: (tmp_path / f"{name}.jsonl").read_text() for name in texts}
    assert not any(word in texts["calls"] for word in ("order", "parcel", *shop.CITIES))
    train, test = ({"".join(filter(str.isdigit, line)) for line in texts[n].splitlines()} for n in ("train", "test"))
    assert len(test) == 100 and not train & test

    row = json.loads(texts["test"].splitlines()[0])
    found = shop.track_parcel(**shop.find_order(int("".join(filter(str.isdigit, row["prompt"])))))
    calls, city = [Call("track_parcel", {}, json.dumps(found))], found["city"]
    cases = (city, calls), (city, []), (" or ".join(shop.CITIES), calls)
    assert [shop.reward(Episode([], 0, *case), row) for case in cases] == [True, False, False]
