from functools import partial

import pytest
import torch

import tutelage
from tutelage.train.run import read_metrics


def test_a_compiled_model_trains_to_the_same_losses(tiny, colours, device, tmp_path, monkeypatch):
    if device == "cpu":  # tracing is what can break; making C++ of the result would take a minute
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"model": tiny(), "steps": 3, "eval_rows": 0, "precision": "fp32"}
    runs = [tutelage.sft(colours, out=tmp_path / str(on), compile=on, **settings).out for on in (False, True)]
    plain, compiled = ([line["loss"] for line in read_metrics(run)] for run in runs)
    assert compiled == pytest.approx(plain, abs=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
