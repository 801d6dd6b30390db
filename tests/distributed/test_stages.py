import os
import signal
import socket
import subprocess
import sys
from importlib.resources import files

import psutil
import pytest
import torch
from ranks import Locked, likes_e, likes_its_letter, on, stage
from safetensors.torch import load_file
from tiny import until, write_rows

import tutelage
from tutelage.train.run import read_metrics

QUICK = {"steps": 3, "precision": "fp32", "eval_rows": 4, "lr": 1e-4}
ZERO = {"dp": 2, "zero": 3}
RL = {"max_tokens": 6, "batch_size": 3, "group_size": 2, "rollouts": "exact"}


def assert_same_model(first, second):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs]).abs().mean() < 2e-7
    losses = [[line["loss"] for line in read_metrics(folder)] for folder in (first, second)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.fixture(scope="module")
def jobs(tiny, colours, tmp_path_factory):
    """Each command's stage, data, settings and layout."""
    folder, model = tmp_path_factory.mktemp("jobs"), {"model": tiny()}
    pairs = write_rows(
        folder / "pairs.jsonl",
        [{"prompt": f"Q{n}", "chosen": "Yes " * (1 + n % 5), "rejected": "No"} for n in range(30)],
    )
    thumbs = write_rows(
        folder / "thumbs.jsonl",
        [{"prompt": f"Q{n}", "completion": "ab" * (1 + n % 4), "label": n % 3 > 0} for n in range(30)],
    )
    (text := folder / "desk.txt").write_bytes((files("tutelage") / "bundled/support_desk.csv").read_bytes()[:9000])
    scorer = str(tutelage.reward(pairs, out=folder / "scorer", **model, **QUICK).out)
    new = {"depth": 2, "max_length": 32, "vocab_size": 300}
    roomy = str(tiny(max_position_embeddings=512))
    agent = {"model": roomy, "tools": Locked, "reward": [likes_its_letter, roomy], "rubric": "Good.", "steps": 2}
    return {
        "pretrain": ("pretrain", text, new | {"optimizer": "adamw", "preset": "classic", "dropout": 0.0}, ZERO),
        "pretrain in a pipeline": ("pretrain", text, new | {"preset": "deepseek"}, {"pp": 2}),
        "pretrain with shared layers": ("pretrain", text, new | {"optimizer": "adamw"}, {"tp": 2}),
        "reward": ("reward", pairs, model, ZERO),
        "dpo": ("dpo", pairs, model, ZERO),
        "kto": ("kto", thumbs, model | {"full": True}, {"dp": 2, "zero": 2}),
        "distill": ("distill", colours, model | {"teacher": str(tiny("qwen3"))}, {"dp": 2, "zero": 1}),
        "grpo": ("grpo", colours, model | RL | {"reward": likes_e, "kl": 0.1, "full": True}, ZERO),
        "grpo in int8": ("grpo", colours, model | RL | {"reward": likes_e, "rollouts": "int8", "steps": 1}, ZERO),
        "grpo with state and a judge": ("grpo", colours, RL | agent, {"dp": 2}),
        "ppo": ("ppo", colours, model | RL | {"reward": scorer}, ZERO),
        "ppo with one update": (
            "ppo",
            colours,
            model | RL | {"reward": scorer, "ppo_epochs": 1, "minibatches": 1},
            {"dp": 2},
        ),
    }


RESUMED = {"zero": ZERO, "optimizer": {"dp": 2, "zero": 1}, "tp": {"tp": 2}, "pp": {"pp": 2}}


@pytest.fixture(scope="module")
def runs(jobs, tiny, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    work = {
        key: (stage, [name, data], QUICK | settings | layout | {"out": folder / key})
        for key, (name, data, settings, layout) in jobs.items()
    }
    sft = QUICK | {"model": tiny(), "full": True, "steps": 8}
    stage("sft", colours, out=folder / "unbroken", **sft)
    for key, layout in RESUMED.items():
        stage("sft", colours, stop_at=5, out=folder / f"from one to {key}", **sft)
        work[f"to {key}"] = (
            stage,
            ["sft", colours],
            sft | layout | {"out": folder / f"from one to {key}", "resume": True},
        )
        work[f"from {key}"] = (
            stage,
            ["sft", colours],
            sft | layout | {"out": folder / f"from {key} to one", "stop_at": 5},
        )
    results = on(2, work)
    for key in RESUMED:
        assert results[f"from {key}"] == "stopped"
        stage("sft", colours, out=folder / f"from {key} to one", resume=True, **sft)
    return folder


def test_every_stage_gives_the_model_that_one_process_does(runs, jobs, tmp_path, subtests):
    for key, (name, data, settings, _) in jobs.items():
        with subtests.test(key):
            assert_same_model(runs / key, stage(name, data, out=tmp_path / key, **QUICK | settings).out)


@pytest.mark.parametrize("layout", RESUMED)
def test_a_run_saved_at_two_ranks_resumes_at_one_and_the_reverse(runs, layout):
    assert_same_model(runs / f"from {layout} to one", runs / "unbroken")
    assert_same_model(runs / f"from one to {layout}", runs / "unbroken")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"zero": 2}, "Add --dp"),
        ({"dp": 2, "pp": 2, "zero": 3}, "--zero 1"),
        ({"tp": 2, "quant": "int8"}, "quantized"),
        ({"tp": 3}, "2 key-value heads"),
    ],
    ids=str,
)
def test_other_layouts_are_refused_with_the_reason(tiny, colours, tmp_path, settings, words):
    with pytest.raises(tutelage.UserError, match=words):
        tutelage.sft(colours, model=tiny(), out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def kill_a_rank(parent, out):
    until(lambda: list((out / "checkpoints").glob("step-*")))
    ranks = [child for child in psutil.Process(parent.pid).children() if "resource_tracker" not in str(child.cmdline())]
    os.kill(ranks[-1].pid, signal.SIGKILL)


def test_a_dead_rank_ends_the_job_with_a_message(tiny, colours, tmp_path):
    flags = [
        "sft",
        colours,
        "--model",
        tiny(),
        "--out",
        tmp_path,
        "--steps",
        "9999",
        "--eval-rows",
        "0",
        "--save-every",
        "2",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "tutelage", *flags, "--dp", "2"], stderr=subprocess.PIPE, text=True
    ) as job:
        kill_a_rank(job, tmp_path)
        said = job.communicate(timeout=60)[1]
    assert (job.returncode, "Traceback" in said, said.count("Rows: ")) == (1, False, 1)
    assert "was ended by SIGKILL. Run the same command with --resume" in said


def test_two_launchers_train_lose_a_rank_and_resume(tiny, colours, tmp_path):
    def launch(*more):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        flags = [
            "sft",
            colours,
            "--model",
            tiny(),
            "--zero",
            "3",
            "--steps",
            "20",
            "--lr",
            "1e-4",
            "--precision",
            "fp32",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        for node in "01":
            command = [sys.executable, "-m", "torch.distributed.run", *meeting, "--node-rank", node, "-m", "tutelage"]
            command += [*flags, "--out", tmp_path / f"machine-{node}", "--save-every", "2", *more]
            yield subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)

    first, second = launch()
    kill_a_rank(second, tmp_path / "machine-0")
    assert "lost touch with another" in first.communicate(timeout=60)[1]
    second.communicate(timeout=60)
    again = list(launch("--resume"))
    said = [job.communicate(timeout=120)[1] for job in again]
    assert ([job.returncode for job in again], "Resuming after step" in said[0]) == ([0, 0], True), said
    assert not (tmp_path / "machine-1").exists()  # the machines need no folder in common
    alone = tutelage.sft(colours, model=tiny(), out=tmp_path / "alone", steps=20, lr=1e-4, precision="fp32")
    assert_same_model(tmp_path / "machine-0", alone.out)
