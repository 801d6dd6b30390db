import gc
import os
import threading
from functools import cache

import hypothesis
import pytest
import torch
from huggingface_hub import constants
from stand_in_hub import Hub
from tiny import make_model, write_rows

from tutelage.hardware import redirect_compiler_caches
from tutelage.train.trainer import Trainer

redirect_compiler_caches()  # the folder is chosen once, and some tests change HOME
os.environ["TUTELAGE_SELF_CHECK"] = "off"  # here and in child processes; tests/backends/test_self_check.py turns it on
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's small chat model. Tests share it, so none may change it."""
    return cache(lambda family="llama", **changes: make_model(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Rows that a small model can learn, and generalise from: each asks for a colour that it names."""
    rows = [
        {"prompt": f"Order {number}: paint it {colour}", "completion": colour}
        for number in range(25)
        for colour in ("red", "green", "blue", "black")
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "colours.jsonl", rows)


@pytest.fixture
def during_step(monkeypatch):
    def arrange(step, action):
        update = Trainer.update

        def once(trainer, *arguments):
            if trainer.step + 1 == step:
                monkeypatch.setattr(Trainer, "update", update)
                action()
            return update(trainer, *arguments)

        monkeypatch.setattr(Trainer, "update", once)

    return arrange


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    tiny()  # its tokenizer comes from the usual cache
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        # The library reads these from the environment once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_other")
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def quick_calibration(monkeypatch, tmp_path_factory):
    """Serving in INT4 calibrates on little text, and keeps the result out of the user's cache."""
    monkeypatch.setattr("tutelage.engine.loading.CALIBRATION_TOKENS", 2048)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp() / "assets"))


@pytest.fixture(autouse=True)
def quick_verdicts(monkeypatch):
    """A random model never stops, and knows no general question."""
    monkeypatch.setattr("tutelage.evals.answers.FREE_TEXT_TOKENS", 32)
    monkeypatch.setattr("tutelage.evals.answers.GENERAL_TOKENS", 1)


@pytest.fixture(autouse=True)
def quick_garbage_collection(tiny):
    """Loading a model collects garbage, which should not have to walk all that the oracles and Numba have imported."""
    tiny()
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks
