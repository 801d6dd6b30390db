"""Which workspace a model gets, and which model a promotion stands for, as projects are retrained, moved and copied."""

import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest
from tiny import chat

import tutelage
from tutelage.console import Terminal
from tutelage.feedback import workspace as database
from tutelage.feedback.default_workspace import default_workspace
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.erasure import erase_copies
from tutelage.feedback.promotions import Promotions, check_replaceable
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hub import Source, locate

RECORD = {"made_by": "tutelage", "format_version": 2, "stage": "sft", "models": {}}
pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.feedback.promotions.NOTICE_SECONDS", 0)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def go(project, monkeypatch):
    """Copies or moves the project, and enters it."""

    def to_new_place(how):
        monkeypatch.chdir(project.parent)
        monkeypatch.chdir(how(project, project.parent / "other" / "place"))

    return to_new_place


def train(folder, weights=None, **run):
    """Nothing here loads a model, so any bytes do for weights."""
    (folder := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / "run.json").write_text(json.dumps(RECORD | run))
    (folder / "model.safetensors").write_text(weights or str(folder))
    return str(folder)


def workspace_name(model):
    return default_workspace(locate(Path(model))).folder.name


def served(model, workspace="desk"):
    return os.path.relpath(Promotions(Workspace(workspace), Terminal()).in_place_of(Path(model)))


def promote(*models, workspace="desk"):
    folders = list(map(train, models))
    for old, new in pairwise(folders):
        Promotions(Workspace(workspace)).promote(old, new)


def version_1(folder, *models):
    """A workspace with one rating on the first model, and a promotion to each further one."""
    Path(folder).mkdir(parents=True)
    with closing(sqlite3.connect(path := Path(folder, "feedback.db").resolve())) as old, old:
        for statement in *database._MIGRATIONS[0], "PRAGMA user_version = 1":
            old.execute(statement)
        values = "(7, 1000, ?, 0, '[]', 'Thanks!')"
        columns = "id, created, model, choice, messages, correction"
        old.execute(f"INSERT INTO feedback ({columns}) VALUES {values}", [Path(before := train(models[0])).name])
        for model in models[1:]:
            run = {"stage": "improve", "data": {str(path): ""}, "models": {before: locate(before).identity()}}
            old.execute("INSERT INTO switches (kind, old, new) VALUES ('promote', ?, ?)", [before, train(model, **run)])
            before = str(Path(model).resolve())


def test_a_comparison_of_version_2_stays_a_preference(tmp_path):
    with closing(sqlite3.connect(tmp_path / "feedback.db")) as old, old:
        for statement in *database._MIGRATIONS[0], *database._MIGRATIONS[1], "PRAGMA user_version = 2":
            old.execute(statement)
        *messages, won = chat("Hi", "Won")
        columns = "id, created, model, choice, owner, messages, answer, rejected"
        values = [json.dumps(value) for value in (messages, won, won | {"content": "Lost"})]
        old.execute(f"INSERT INTO feedback ({columns}) VALUES (7, 1000, 'desk', 0, 'ann', ?, ?, ?)", values)
    [entry] = Entries(Workspace(tmp_path)).all()
    assert entry == Entry("desk", messages, None, won, rejected=entry.loser, created=1000, id=7, owner="ann")
    assert entry.loser["content"] == "Lost"


@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_models_of_one_name_keep_their_own_workspaces(go, how):
    models = [os.path.relpath(train(name, "the same weights")) for name in ("hr/sft", "shop/sft", "old/shop/sft")]
    assert list(map(workspace_name, models)) == ["sft", "shop-sft", "shop-sft-2"]
    train("shop/sft", "retrained")
    go(how)
    assert list(map(workspace_name, models[::-1])) == ["shop-sft-2", "shop-sft", "sft"]
    Path("hr").rename("people")
    assert [workspace_name(train("new/sft")), workspace_name("people/sft")] == ["new-sft", "sft"]


def test_serving_from_inside_a_models_folder_puts_no_ratings_there(project, monkeypatch):
    monkeypatch.chdir(train("runs/desk"))
    assert default_workspace(locate(".")).folder == project / "runs/workspaces/desk"


def test_servers_that_start_together_get_different_workspaces():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(workspace_name, [train(f"{team}/sft") for team in range(8)]))) == 8


@pytest.mark.parametrize("evidence", ["promotion", "age"])
def test_a_workspace_of_version_1_goes_to_its_own_model(go, evidence):
    version_1("workspaces/sft", "hr/sft", *["hr/better"] * (evidence == "promotion"))
    if evidence == "age":
        os.utime("hr/sft/config.json", (900, 900))
    train("shop/sft")
    go(shutil.copytree)
    assert default_workspace(Source("acme/sft", Path("cache"), "commit")).folder.name == "acme-sft"
    assert [workspace_name("shop/sft"), workspace_name("hr/sft")] == ["shop-sft", "sft"]


@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("version", [1, 2])
def test_promotions_go_with_the_project(go, how, version):
    models = "runs/desk", "runs/desk-2", "runs/desk-3"
    version_1("desk", *models) if version == 1 else promote(*models)
    go(how)
    assert served("runs/desk") == served("runs/desk-2") == str(Path("runs/desk-3"))
    assert tutelage.rollback(workspace="desk").new == str(Path("runs/desk-2").resolve())
    assert served("runs/desk") == str(Path("runs/desk-2"))


def test_models_may_move_without_their_workspace():
    promote("runs/desk", "runs/desk-2")
    Path("runs").rename("models")
    assert served("models/desk") == str(Path("models/desk-2"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_retrained_model_is_served_itself(capsys, version):
    version_1("desk", "old", "new") if version == 1 else promote("old", "new")
    train("old", "retrained")
    assert served("old") == "old"
    assert "has changed since" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("damage", "words"), [(shutil.rmtree, "is missing"), (lambda new: train(new, "other"), "has changed")]
)
def test_a_lost_successor_is_named_and_can_be_rolled_back(damage, words, version):
    version_1("desk", "old", "new") if version == 1 else promote("old", "new")
    damage("new")
    with pytest.raises(tutelage.UserError, match=f"new was promoted in place of old, but {words}"):
        served("old")
    tutelage.rollback(workspace="desk")
    assert served("old") == "old"


def test_starting_again_hashes_no_weights(monkeypatch):
    promote("old", "new")
    monkeypatch.delattr(Source, "identity")
    assert (served("old"), workspace_name("old"), served("old", "workspaces/old")) == ("new", "old", "old")


def test_migrating_keeps_the_entries_and_never_reuses_an_id():
    version_1("desk", "old")
    entries = Entries(Workspace("desk"))
    assert entries.all() == [Entry("old", [], None, None, correction="Thanks!", created=1000, id=7)]
    entries.delete(7)
    assert entries.save(Entry("old", [], None, None, correction="Again"))[0].id == 8


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_in_service_or_kept_for_a_rollback_is_not_replaced(project, monkeypatch, version):
    models = "runs/old", "runs/new"
    version_1("far/away", *models) if version == 1 else promote(*models, workspace="far/away")
    shutil.copytree("runs/new", "runs/backup")
    monkeypatch.chdir(project.parent)
    check_replaceable(project / "runs/backup")
    for model in models:
        with pytest.raises(tutelage.UserError, match=r"kept for a rollback, in the workspace .*away"):
            check_replaceable(project / model)
    tutelage.rollback(workspace=project / "far/away")
    for model in models:
        check_replaceable(project / model)


def test_another_programs_database_nearby_does_not_stop_an_overwrite():
    Path("app").mkdir()
    with closing(sqlite3.connect("app/feedback.db")) as other:
        other.execute("CREATE TABLE votes (text)")
    assert check_replaceable(Path(train("desk"))) is None


def test_a_released_project_opens_in_another_place_and_deleting_reaches_its_reports(project):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1.zip", project)
    assert (workspace_name("desk"), served("desk", "workspaces/desk")) == ("desk", "desk-2")
    asked = json.loads(Path("desk-2/run.json").read_text())["verdict"]["samples"][0]["prompt"]
    entries = Entries(workspace := Workspace("workspaces/desk"))
    [entry] = [entry for entry in entries.all() if entry.messages[-1]["content"] == asked]
    entries.delete(entry.id)
    erase_copies(workspace, entry, project / "desk")
    files = [*project.glob("desk-2*/*.*"), *project.glob("workspaces/desk/*")]
    assert [path for path in files if asked.encode() in path.read_bytes()] == []
