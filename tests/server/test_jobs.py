"""Files and fine-tuning jobs, through the `openai` client. Each job that trains costs a process, so few do."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import openai
import psutil
import pytest
from openai.types import FileObject
from openai.types.fine_tuning import FineTuningJob, FineTuningJobEvent
from openai.types.fine_tuning.jobs import FineTuningJobCheckpoint
from serving import running
from tiny import chat

import tutelage
from tutelage.server.tuned import MAX_LOADED, TunedModels

PAIRS = [
    {
        "input": {"messages": chat(f"Order {number}")},
        "preferred_output": [{"role": "assistant", "content": "red"}],
        "non_preferred_output": [{"role": "assistant", "content": "blue"}],
    }
    for number in range(8)
]


@pytest.fixture(autouse=True)
def nearly_usual_priority(monkeypatch):
    """Beside other tests, a job of low priority would hardly run."""
    monkeypatch.setattr("tutelage.server.jobs.process.NICENESS", 1)


def upload(client, rows, name="rows.jsonl"):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return client.files.create(file=(name, content), purpose="fine-tune").id


def wait_for(condition, pause=0.1):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


def finished(client, job):
    wait_for(lambda: client.fine_tuning.jobs.retrieve(job.id).status not in ("queued", "running"))
    return FineTuningJob.model_validate(client.fine_tuning.jobs.retrieve(job.id).to_dict())


def events(client, job):
    """Oldest first."""
    listed = client.fine_tuning.jobs.list_events(job.id, limit=50)
    return [FineTuningJobEvent.model_validate(event.to_dict()) for event in listed][::-1]


def steps(client, job):
    return [event.data["step"] for event in events(client, job) if event.type == "metrics"]


def trainer(workspace, job):
    return psutil.Process(json.loads((workspace / "jobs" / job.id / "object.json").read_text())["internal"]["pid"])


def test_files_are_listed_read_and_deleted(serve, tmp_path):
    client = serve([]).client
    names = ["a.jsonl", "../../b.CSV", "数据.xlsx"]
    made = [client.files.create(file=(name, name.encode()), purpose="fine-tune") for name in names]
    other = FileObject.model_validate(client.files.create(file=b"{}", purpose="batch").to_dict())
    assert [(file.filename, file.bytes) for file in made] == [(name, len(name.encode())) for name in names]
    assert [client.files.content(file.id).text for file in made] == names
    assert list(client.files.list(purpose="fine-tune", order="asc", limit=2)) == made
    assert client.files.wait_for_processing(other.id).id == next(iter(client.files.list())).id == other.id
    stored = tmp_path / "workspace/files" / made[1].id / f"{made[1].id}.csv"
    assert [path for path in tmp_path.rglob("*") if path.suffix.lower() == ".csv"] == [stored]
    assert all(client.files.delete(file.id).deleted for file in client.files.list(limit=1))
    assert not list(tmp_path.rglob("file-*"))
    with pytest.raises(openai.NotFoundError):
        client.files.content(other.id)


def test_a_bad_upload_is_refused_and_leaves_nothing(serve):
    server = serve([], upload_mb=1)
    with pytest.raises(openai.APIStatusError, match=r"over 1 MB.*--upload-mb"):
        server.client.files.create(file=b"x" * 2**20, purpose="batch")
    for fields in {"file": b""}, {"purpose": "vision"}, {"expires_after": {"anchor": "created_at", "seconds": 3600}}:
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            server.client.files.create(**{"file": b"x", "purpose": "batch"} | fields)
    for kind in "application/json", "multipart/form-data", "multipart/form-data; boundary=x":
        assert server.http.post("/v1/files", content=b"{}", headers={"content-type": kind}).status_code == 400
    assert not server.workspace.exists()


def test_files_and_jobs_need_the_admin_key(serve):
    user = serve([], api_key="any", admin_key="admin").client
    file = upload(admin := user.with_options(api_key="admin"), PAIRS)
    for call in (
        lambda: upload(user, PAIRS),
        lambda: user.files.content(file),
        lambda: user.fine_tuning.jobs.create(model="x", training_file=file),
        lambda: user.fine_tuning.jobs.list(),
        lambda: user.models.delete("ft:x"),
    ):
        with pytest.raises(openai.PermissionDeniedError, match="--admin-key"):
            call()
    assert admin.fine_tuning.jobs.list().data == []


def test_a_job_that_names_a_path_or_makes_no_sense_is_refused(server, tiny, colours):
    usual = {"model": server.llm.name, "training_file": upload(server.client, PAIRS)}
    for param, fields in [
        ("model", {"model": str(tiny("qwen3"))}),
        ("model", {"model": "gpt-4o-mini"}),
        ("training_file", {"training_file": str(colours)}),
        ("validation_file", {"validation_file": f"../files/{usual['training_file']}"}),
        ("training_file", {"training_file": server.client.files.create(file=b"{}", purpose="batch").id}),
        ("options", {"options": {"eval_data": str(colours)}}),
        ("options", {"options": {"system": "a\0b"}}),
        ("options", {"options": {"steps": 2}, "hyperparameters": {"n_epochs": 2}}),
        ("suffix", {"suffix": "../x"}),
        ("method", {"method": {"type": "reinforcement"}}),
        ("method", {"method": {"type": "supervised", "dpo": {}}}),
        ("method", {"method": {"type": "dpo"}, "options": {"decline": "No."}}),
        ("hyperparameters", {"hyperparameters": {"n_epochs": 0}}),
        ("integrations", {"integrations": [{"type": "wandb"}]}),
    ]:
        response = server.http.post("/v1/fine_tuning/jobs", json=usual | fields)
        assert response.status_code in (400, 404) and response.json()["error"]["param"] == param, fields
    assert server.client.fine_tuning.jobs.list().data == []


@contextmanager
def doomed_server(model, workspace):
    """A server in a process of its own, which is killed at the end."""
    setup = "from tutelage.server.jobs import process; process.NICENESS = 0; from tutelage.cli import main; main()"
    command = [sys.executable, "-c", setup, "serve", model, "--port=0", "--quant=none", f"--workspace={workspace}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            url = next(found[0] for line in child.stderr if (found := re.search(r"http://\S+/v1", line)))
            with openai.OpenAI(base_url=url, api_key="any") as client:
                yield client
        finally:
            child.kill()


def test_jobs_survive_a_kill_and_a_restart_and_their_models_answer(tiny, colours, tmp_path):
    workspace, base = tmp_path / "workspace", tiny()
    with doomed_server(base, workspace) as client:
        create = client.fine_tuning.jobs.create
        job = create(
            model=base.name,
            training_file=client.files.create(file=colours, purpose="fine-tune").id,
            hyperparameters={"n_epochs": 3, "batch_size": 2, "learning_rate_multiplier": 8},
            suffix="colours",
            metadata={"team": "paint"},
            extra_body={"options": {"system": "--overwrite", "eval_rows": 4}},
        )
        waiting = create(model=base.name, training_file=job.training_file)
        out = workspace / "jobs" / job.id / "model"
        wait_for(lambda: any(path.stat().st_size for path in out.glob("metrics.jsonl")), pause=0.01)
        (orphan := trainer(workspace, job)).suspend()  # so that it is still at work when the next server starts
        assert client.chat.completions.create(model="any", messages=chat("Hi"), max_tokens=2).model == base.name
        assert [each.status for each in client.fine_tuning.jobs.list()] == ["queued", "running"]
        assert client.fine_tuning.jobs.cancel(waiting.id).status == "cancelled"
        orphan.resume()  # the system would hang up on a process that is suspended when its parent dies
    orphan.suspend()

    # The next server follows the same process, and at its own end has it save a checkpoint.
    with running([], workspace=workspace) as server:
        taken = (out / "metrics.jsonl").read_text().count("\n")
        wait_for(lambda: len(steps(server.client, job)) == taken)
        assert trainer(workspace, job) == orphan
        orphan.resume()
    assert list(out.glob("checkpoints/*")) and not (out / "config.json").exists()

    with running([], workspace=workspace, quant="none") as server:
        client, job = server.client, finished(server.client, job)
        assert (job.status, job.error) == ("succeeded", None)
        name = job.fine_tuned_model
        assert re.fullmatch(rf"ft:{base.name}:colours:\w{{8}}", name)
        record = json.loads((out / "run.json").read_text())
        assert [record["options"][key] for key in ("batch_size", "lr", "system")] == [2, 0.008, "--overwrite"]

        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        history = events(client, job)
        curve = [
            (e.data["step"], e.data["train_loss"], e.data.get("valid_loss")) for e in history if e.type == "metrics"
        ]
        assert curve == [(line["step"], line["loss"], line.get("eval_loss")) for line in metrics]
        assert job.trained_tokens == sum(line["tokens"] for line in metrics)
        said = "\n".join(event.message for event in history)
        assert [said.count(words) for words in ("has started", "is resuming", "Resuming after step")] == [1, 1, 1]
        verdict = history[-2].data["verdict"]
        assert verdict["outcome"] == record["verdict"]["outcome"] and verdict["samples"]
        assert verdict["headline"] in history[-2].message
        [kept] = client.fine_tuning.jobs.checkpoints.list(job.id)
        FineTuningJobCheckpoint.model_validate(kept.to_dict())
        assert (kept.step_number, kept.fine_tuned_model_checkpoint) == (record["kept_step"], name)

        answer = client.chat.completions.create(model=name, messages=chat("Order 1: paint it red"))
        expected = tutelage.load(out, quant="none").chat("Order 1: paint it red")
        assert (answer.model, answer.choices[0].message.content) == (name, expected)
        assert [each.id for each in client.fine_tuning.jobs.list(metadata={"team": "paint"})] == [job.id]
        assert [event.message for event in events(client, waiting)] == ["The job is queued.", "The job was cancelled."]
        with pytest.raises(openai.BadRequestError, match="already succeeded"):
            client.fine_tuning.jobs.cancel(job.id)

    with running(base, workspace=workspace) as server:
        client, settings = server.client, {"hyperparameters": {"beta": 0.3, "n_epochs": 1}}
        assert [model.id for model in client.models.list()] == [base.name, name]
        second = client.fine_tuning.jobs.create(
            model=name,
            training_file=upload(client, PAIRS),
            method={"type": "dpo", "dpo": settings},
            extra_body={"options": {"eval_rows": 0}},
        )
        with pytest.raises(openai.ConflictError, match=second.id):
            client.models.delete(name)
        second = finished(client, second)
        record = json.loads((workspace / "jobs" / second.id / "model/run.json").read_text())
        assert (record["stage"], record["options"]["beta"], record["options"]["model"]) == ("dpo", 0.3, str(out))
        assert second.fine_tuned_model.startswith(f"ft:{base.name}::")
        assert client.models.delete(name).deleted and not out.parent.exists()
        for asked, answering in (second.fine_tuned_model,) * 2, ("gpt-4", base.name):
            assert client.chat.completions.create(model=asked, messages=chat("Hi"), max_tokens=2).model == answering
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model=name, messages=chat("Hi"))


def test_a_cancelled_job_is_stopped_and_a_failed_one_says_why(serve):
    server = serve()
    client, jobs = server.client, server.client.fine_tuning.jobs
    first, lost, bad = (
        jobs.create(model=server.llm.name, training_file=upload(client, rows)) for rows in (PAIRS, PAIRS, PAIRS)
    )
    client.files.delete(lost.training_file)
    wait_for(lambda: jobs.retrieve(first.id).status == "running")
    process = trainer(server.workspace, first)
    assert process.nice() == min(psutil.Process().nice() + 1, 19)
    assert server.http.delete(f"/v1/fine_tuning/jobs/{first.id}").status_code == 409
    jobs.cancel(first.id)
    assert lost.training_file in finished(client, lost).error.message
    assert not process.is_running() and finished(client, first).status == "cancelled"
    bad = finished(client, bad)
    assert bad.status == "failed" and re.search(r"no usable row(.|\n)*dpo", bad.error.message)
    assert events(client, bad)[-1].level == "error" and jobs.checkpoints.list(bad.id).data == []
    assert server.http.delete(f"/v1/fine_tuning/jobs/{bad.id}").json()["deleted"]


def test_a_job_from_a_newer_version_is_refused(tmp_path):
    (folder := tmp_path / "jobs/ftjob-1").mkdir(parents=True)
    (folder / "object.json").write_text('{"format_version": 2}')
    with pytest.raises(tutelage.UserError, match="newer Tutelage"):
        tutelage.serve(workspace=tmp_path, port=0)


def test_only_the_latest_used_of_many_tuned_models_stay_loaded(tiny):
    tuned = TunedModels(lambda folder: tutelage.load(folder, quant="none"))
    tuned.folders |= {f"ft:{number}": tiny() for number in range(MAX_LOADED + 1)}
    first, *others, last = tuned.folders
    kept = tuned.get(first)
    for name in *others, first, last:
        tuned.get(name)
    assert [llm.name for llm in tuned.loaded()] == [*others[1:], first, last] and tuned.get(first) is kept
