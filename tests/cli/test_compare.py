import json
import shutil
from pathlib import Path

import pytest
from tiny import write_rows

import tutelage
from tutelage.cli import main

COLOURS = "red", "green", "blue", "black"


@pytest.fixture(scope="module")
def runs(tiny, colours, tmp_path_factory):
    """One run learns the colours, and one hardly moves."""
    folder = tmp_path_factory.mktemp("runs")
    tutelage.sft(colours, model=str(tiny()), out=folder / "good", full=True, lr=0.01, steps=60, patience=0)
    tutelage.sft(colours, model=str(tiny()), out=folder / "idle", full=True, lr=1e-6, steps=1, patience=0)
    return str(folder / "idle"), str(folder / "good")


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_stored_verdicts_beside_the_options_that_differ(runs, capsys):
    main(["compare", *runs, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["options"] == {"--steps": [1, 60], "--lr": [1e-6, 0.01]}
    stored = [json.loads(Path(run, "run.json").read_text())["verdict"] for run in runs]
    assert [verdict["loss"] for verdict in result["verdicts"]] == [verdict["loss"] for verdict in stored]
    [rival] = (line for line in str(tutelage.compare(runs[0])).splitlines() if line.startswith("A TF-IDF"))
    assert f"{stored[0]['tfidf']['against']['value']:.1%} (" in rival
    assert (result["notes"], result["best"]) == ([], None)
    assert "{value:.3f} ({low:.3f} to {high:.3f})".format(**stored[1]["loss"]["model"]) in str(tutelage.compare(runs))


def test_another_seed_holds_out_other_rows(runs, tmp_path):
    record = json.loads(Path(runs[0], "run.json").read_text())
    record["options"]["seed"] = 1
    (tmp_path / "run.json").write_text(json.dumps(record))
    [note] = tutelage.compare([*runs, tmp_path]).notes
    assert f"({runs[0]}, {runs[1]}; {tmp_path}), so the figures are not comparable" in note


def test_on_new_rows_the_best_is_named_and_training_rows_are_left_out(runs, colours, tiny, tmp_path):
    rows = [
        {"prompt": f"Order {n}: paint it {colour}", "completion": colour} for n in (31, 42, 53) for colour in COLOURS
    ]
    data = write_rows(tmp_path / "test.jsonl", [*rows, *map(json.loads, colours.read_text().splitlines())])
    result = tutelage.compare([*runs, tiny()], data=data)
    assert (result.best, result.clearly) == (runs[1], True)
    assert [verdict.rows for verdict in result.verdicts] == [12 + 10] * 3  # the new rows, and the held-out ones
    assert result.notes[0].startswith("Left out: 90 rows")


def test_a_tie_is_not_clear(runs, colours, tmp_path):
    result = tutelage.compare([runs[0], shutil.copytree(runs[0], tmp_path / "copy")], data=colours, max_rows=4)
    assert not result.clearly and "No run is clearly the best" in str(result)


def test_released_runs(released):
    result = tutelage.compare(["desk", "desk-2", "int4", "stopped/sft"])
    assert result.options["stage"] == ["sft", "improve", "quantize", "sft"]
    for words in "6.154 (4.396 to 7.913)", "3.557 (", "int4 has no verdict", "sft is not finished", "not comparable":
        assert words in str(result)
    for data, metric in ("answers.jsonl", "loss"), ("pairs.jsonl", "agreement"):
        Path("desk/run.json").write_text(Path("desk/run.json").read_text().replace("/srv/project/base", "base"))
        result = tutelage.compare(["desk", "desk-2"], data=data, max_rows=2)
        assert all(metric in verdict.metrics for verdict in result.verdicts)
        assert "The training rows of desk cannot all be read again" in result.notes[0]


def test_refusals(released):
    for runs, words in ([], "No run"), (["desk", "base"], "base is not the folder of a run"):
        with pytest.raises(tutelage.UserError, match=words):
            tutelage.compare(runs)
