import json
from pathlib import Path

import pytest

import tutelage
from tutelage.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples/rlhf.toml"


@pytest.fixture
def recipe(tiny, tmp_path):
    """The shipped recipe, on a small model, beside a copy of its data."""

    def write(*changes):
        text = "max_rows = 16\neval-rows = 4\nprecision = 'fp32'\n" + EXAMPLE.read_text()
        for old, new in ("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())), ("steps = 30", "steps = 2"), *changes:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "support_feedback.csv").write_bytes(EXAMPLE.with_name("support_feedback.csv").read_bytes())
        (tmp_path / "recipe.toml").write_text(text, "utf-8-sig", newline="\r\n")
        return tmp_path / "recipe.toml"

    return write


def saved_at(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("*/model.safetensors")}


def test_stages_chain_and_only_what_changed_is_run_again(recipe, tmp_path, capsys):
    main(["run", str(recipe()), "--out", str(out := tmp_path / "out")])
    assert capsys.readouterr().out.count("Saved in") == 3
    options, first = json.loads((out / "ppo/run.json").read_text())["options"], saved_at(out)
    assert (options["model"], options["reward"]) == (str(out / "sft"), [str(out / "reward")])

    assert list(tutelage.run(recipe(), out=out)) == ["sft", "reward", "ppo"]
    assert saved_at(out) == first
    changed = recipe(("[reward]", "[reward]\nlr = 0.01"))
    with pytest.raises(tutelage.UserError, match="--lr was"):
        tutelage.run(changed, out=out)
    tutelage.run(changed, out=out, overwrite=True)
    assert {name for name, time in saved_at(out).items() if time != first[name]} == {"reward", "ppo"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("[ppo]", "[ppo]\nclipp = 0.1"), r"\[ppo\]: There is no option clipp. Did you mean clip"),
        (("[ppo]", "[ppo]\nlr = 'fast'"), "--lr must be above 0"),
        (("[ppo]", "[ppo]\nfull = 'no'"), "--full must be true or false"),
        (("[ppo]", "[ppo]\ndata = 'gone.csv'"), "no file .*gone.csv"),
        (("[ppo]", "[polish]"), "'polish' is not a stage"),
        (("max_rows", "maxrows"), "no stage has the option maxrows"),
        (("[ppo]", "[ppo"), "cannot be read as TOML"),
        (("[ppo]", '[ppo]\ndata = "C:\\Users\\a.csv"'), "single quotes"),
        (("[ppo]", '[ppo]\ndata = "D:\\data\\a.csv"'), "single quotes"),
    ],
)
def test_a_mistake_anywhere_is_found_before_any_stage_runs(recipe, tmp_path, change, message):
    with pytest.raises(tutelage.UserError, match=message):
        tutelage.run(recipe(change), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rewards_on_the_command_line(tiny, colours, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def reward(completion, row):\n    return 3")
    rewards = ["--reward", f"{tmp_path}/mine.py", "--reward=-0.5*regex:.*", "--max-tokens", "4"]
    main(["grpo", str(colours), "--model", str(tiny()), "--out", str(tmp_path / "out"), "--steps", "1", *rewards])
    capsys.readouterr()
    main(["eval", str(tmp_path / "out"), str(colours), "--json", *rewards])
    assert json.loads(capsys.readouterr().out)["reward"]["model"]["value"] == 2.5


def test_a_top_level_teacher_is_for_distilling_and_not_for_sft(tiny, colours, tmp_path):
    shared = {"model": str(tiny()), "teacher": str(tiny("llama-biases")), "data": str(colours), "steps": 1}
    shared |= {"max_rows": 4, "eval_rows": 0, "replay": 0, "max_tokens": 2}
    lines = [f"{key} = {json.dumps(value)}" for key, value in shared.items()]
    (recipe := tmp_path / "recipe.toml").write_text("\n".join([*lines, "[sft]", "[distill]"]))
    assert list(tutelage.run(recipe, out=tmp_path / "out")) == ["sft", "distill"]
