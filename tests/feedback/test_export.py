import datasets
import pytest
import trl
from tiny import make_tokenizer, theirs

import tutelage
from tutelage.cli import main
from tutelage.data.examples import encode_rows
from tutelage.data.reader import read
from tutelage.feedback.entries import Entries
from tutelage.feedback.training_rows import training_rows
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.stages import STAGES

TRAINED = {
    "sft": ["Good<|im_end|>", "Better 猫<|im_end|>", "Cut of"],
    "dpo": ["Better 猫<|im_end|>", "Wrong<|im_end|>", "Won<|im_end|>", "Lost<|im_end|>"],
    "kto": [f"{text}<|im_end|>" for text in ("Good", "Bad", "Wrong", "Better 猫", "Won", "Lost")] + ["Cut of"],
}


@pytest.fixture
def mixed(give):
    give("One?", "Unrated", "Two?", "Good", rating="up")
    give("Three?", "Bad", rating="down")
    give("Four?", "Wrong", correction="Better 猫")
    give("Five?", "Won", rejected="Lost")
    give("Six?", "Cut of", rating="up", cut=True)


@pytest.mark.parametrize("stage", TRAINED)
def test_our_stages_and_trl_train_on_the_export(mixed, workspace, tmp_path, tiny, stage):
    out = tutelage.export_feedback(workspace=workspace, out=tmp_path / "rows.jsonl", stage=stage)
    dataset, encoder = read([out], STAGES[stage].kinds), load_encoder(locate(tiny()))
    examples = encode_rows(dataset.rows, encoder, 256).examples
    assert [encoder.tokenizer.decode(e.tokens[index] for index in e.targets) for e in examples] == TRAINED[stage]
    if stage == "kto":
        assert [row.label for row in dataset.rows] == [True, False, False, True, True, False, True]

    rows = datasets.Dataset.from_json(str(out), cache_dir=tmp_path)
    settings = getattr(trl, f"{stage.upper()}Config")(
        tmp_path / "trl", max_steps=1, use_cpu=True, bf16=False, save_strategy="no"
    )
    trainer = getattr(trl, f"{stage.upper()}Trainer")(
        theirs(tiny()), args=settings, train_dataset=rows, processing_class=make_tokenizer()
    )
    assert len(trainer.train_dataset) == len(dataset.rows)
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("sft", ["Better", "Best"]),
        ("dpo", ["Better", "Liked", "Won", "Lost", "Best", "Won"]),
        ("kto", [("Liked", False), ("Better", True), ("Lost", False), ("Best", True)]),
    ],
)
def test_a_corrected_answer_is_never_good_and_a_tie_gives_no_row(give, workspace, tmp_path, stage, expected):
    give("One?", "Liked", rating="up", correction="Better")
    give("Two?", "Won", rejected="Lost")
    give("Two?", "Won", correction="Best")
    give("Three?", "Same", rejected="Equal", tie=True)
    rows = read([tutelage.export_feedback(workspace=workspace, out=tmp_path / "rows.jsonl", stage=stage)]).rows
    assert [text if row.label is None else (text, row.label) for row in rows for text in row.answers] == expected
    learned = [(*row.answers, row.label) for row in training_rows(Entries(Workspace(workspace)).all())]
    assert learned == [("Better", None), ("Won", "Lost", None), ("Best", None), ("Liked", False)]


def test_the_default_is_the_stage_that_fits(give, workspace, tmp_path, capsys):
    def exported():
        main(["feedback", "export", "--workspace", str(workspace), "--out", str(tmp_path / "rows.jsonl")])
        return {row.kind for row in read([tmp_path / "rows.jsonl"]).rows}

    with pytest.raises(SystemExit):
        exported()
    assert "holds no feedback" in capsys.readouterr().err
    give("Four?", "Wrong", rating="down", correction="Better")
    assert exported() == {"answer"}
    give("Five?", "Won", rejected="Lost")
    assert exported() == {"thumb"}
    assert "--stage dpo gives 2" in capsys.readouterr().err


def test_a_file_with_rows_of_its_own_is_replaced_only_when_asked(mixed, workspace, tmp_path):
    out = tutelage.export_feedback(workspace=workspace, out=tmp_path / "rows.jsonl")
    out.write_bytes(edited := out.read_bytes() + b'{"prompt": "Mine", "completion": "Too"}\n')
    with pytest.raises(tutelage.UserError, match="--overwrite"):
        tutelage.export_feedback(workspace=workspace, out=out)
    assert out.read_bytes() == edited
    assert b"Mine" not in tutelage.export_feedback(workspace=workspace, out=out, overwrite=True).read_bytes()
