"""A training method is one `Stage`, and no other code knows it by name."""

import re
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

import tutelage
from tutelage.cli import main
from tutelage.methods.stages import STAGES

SOURCE = Path(tutelage.__file__).parent
# "reward" is also an option and a metric, so it counts only beside the word stage.
NAME = f"""["']({"|".join([*sorted(STAGES.keys() - {"reward"}), "improve", "classic"])})["']"""
BRANCH = re.compile(
    rf"""([=!]=| in|\bcase) [(\[{{]?{NAME}|{NAME} (if|in|[=!]=) |\w\[{NAME}\]|stage\W* [=!]= "reward\""""
)


@pytest.mark.parametrize(
    "code",
    ['stage == "reward"', 'name not in ("sft", "dpo")', '"kto" if x else y', 'CACHES["distill"]', 'p == "classic"'],
)
def test_a_branch_on_a_name_is_recognized(code):
    assert BRANCH.search(code)


def test_no_code_branches_on_the_name_of_a_stage_or_a_preset():
    paths = [path for path in SOURCE.rglob("*.py") if path.name != "version_1.py"]  # which migrates stored names
    lines = [f"{path.name}: {line}" for path in paths for line in path.read_text("utf-8").splitlines()]
    assert len(paths) > 50 and not [line for line in lines if BRANCH.search(line)]


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_a_stage_has_its_code_its_function_and_its_command(stage, capsys):
    assert callable(resolve_name(f"tutelage.methods.{stage.name}:{stage.name}"))
    assert callable(resolve_name(f"tutelage.evals.{stage.evaluation}"))
    assert stage.name in tutelage.__all__ and getattr(tutelage, stage.name).__name__ == stage.name
    main([stage.name, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert stage.summary in shown and "--batch-size" in shown
    assert ("--beta" in shown) == hasattr(stage.options, "beta")


def test_a_command_whose_evaluation_failed_exits_with_1(monkeypatch, capsys):
    result = SimpleNamespace(out="out", verdict=None, report="report.html", evaluation_error="out of memory")
    monkeypatch.setattr(tutelage, "sft", lambda *_, **__: result)
    with pytest.raises(SystemExit, match="1"):
        main(["sft", "rows.csv", "--out", "out"])
    assert "Saved in out." in capsys.readouterr().out
