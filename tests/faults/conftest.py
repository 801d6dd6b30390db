import shutil
from functools import cache

import pytest
from tiny import chat, write_rows

import tutelage
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.workspace import Workspace

STAGES = "pretrain", "sft", "reward", "dpo", "kto", "ppo", "grpo", "distill", "improve"


@pytest.fixture(scope="session")
def train(tiny, tmp_path_factory):
    """Two steps of any stage, each with its checkpoint. `rows` and `model` are what it starts from."""
    folder = tmp_path_factory.mktemp("inputs")

    @cache
    def inputs(stage, rows):
        asked = [f"Bike {number}?" for number in range(rows)]
        if stage == "improve":
            for prompt in asked:
                question, answer = chat(prompt, "No.")
                Entries(Workspace(folder / str(rows))).save(Entry("tiny", [question], None, answer, correction="Ride."))
            return folder / str(rows)
        row = {
            "pretrain": lambda prompt: {"text": f"{prompt} Ride on, and mind the road."},
            "reward": lambda prompt: {"prompt": prompt, "chosen": "Ride.", "rejected": "No."},
            "dpo": lambda prompt: {"prompt": prompt, "chosen": "Ride.", "rejected": "No."},
            "kto": lambda prompt: {"prompt": prompt, "completion": "Ride.", "label": prompt < "Bike 2"},
            "sft": lambda prompt: {"prompt": prompt, "completion": "Ride."},
        }.get(stage, lambda prompt: {"prompt": prompt})
        return write_rows(folder / f"{stage}-{rows}.jsonl", map(row, asked))

    def run(stage, out, rows=4, model=None, **options):
        usual = {"out": out, "steps": 2, "save_every": 1, "keep": 1, "batch_size": 2, "precision": "fp32"}
        if stage == "improve":
            return tutelage.improve(model or tiny(), workspace=inputs(stage, rows), **usual | options)
        usual |= {"eval_rows": 0}
        if stage == "pretrain" and not model:
            usual |= {"depth": 1, "vocab_size": 300, "max_length": 16}
        else:
            usual |= {"model": model or tiny()}
        if stage in ("ppo", "grpo"):
            usual |= {"reward": length, "max_tokens": 4, "group_size": 2}
        if stage == "distill":
            usual |= {"teacher": str(tiny("llama-biases")), "max_tokens": 4}
        return getattr(tutelage, stage)(inputs(stage, rows), **usual | options)

    return run


def length(completion, row):
    return len(completion)


@pytest.fixture
def hub(hub, tiny, contents):
    hub.push(contents(tiny()), repo="acme/model")
    return hub


@pytest.fixture(params=STAGES)
def stage(request):
    return request.param


@pytest.fixture(scope="session")
def unbroken(train, tmp_path_factory):
    return cache(lambda stage: train(stage, tmp_path_factory.mktemp(stage)).out)


@pytest.fixture
def finished(unbroken, stage, tmp_path):
    return shutil.copytree(unbroken(stage), tmp_path / "finished")


@pytest.fixture(scope="session")
def contents():
    """A folder's files, less those that say when or where the run was."""

    def read(folder, but=("run.json", "metrics.jsonl", "report.html")):
        paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in but)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    return read
