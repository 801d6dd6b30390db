"""Each way to share out a model, against one process. Adam would hide a constant factor, so raw gradients count."""

import pytest
import torch
from ranks import five_steps, on
from tiny import ALIGNED

LAYOUTS = {
    2: [{"dp": 2}, {"dp": 2, "zero": 1}, {"dp": 2, "zero": 2}, {"dp": 2, "zero": 3}, {"tp": 2}, {"pp": 2}],
    4: [
        {"dp": 2, "tp": 2},
        {"dp": 2, "tp": 2, "zero": 3},
        {"dp": 2, "pp": 2, "zero": 1},
        {"tp": 2, "pp": 2},
        {"pp": 4},
    ],
}
MODELS = {
    "llama, tied": ("llama", ALIGNED | {"num_hidden_layers": 4}, {"full": True}),
    "gpt2, LoRA": ("gpt2", {"n_layer": 4, "n_embd": 96}, {}),
    "qwen3, checkpointed": ("qwen3", {"num_hidden_layers": 4}, {"full": True, "saver": "checkpoint"}),
    "gpt2, with biases": ("gpt2", {"n_layer": 4}, {"full": True}),
    "deepseek": ("deepseek", {"num_hidden_layers": 4}, {"full": True}),
    "llama, QLoRA": ("llama", {"num_hidden_layers": 4}, {"quant": "int4"}),
    "gemma3": ("gemma3", {}, {"full": True}),
    "gemma4, checkpointed": ("gemma4", {}, {"full": True, "saver": "checkpoint"}),
    "qwen3.5": ("qwen3.5", {}, {"full": True}),
}


def is_tried(layout, model):
    """Every layout takes a tied model and LoRA. The other models go where they differ from those."""
    also = {
        "qwen3, checkpointed": [{"tp": 2}, {"dp": 2, "zero": 3}],
        "gpt2, with biases": [{"tp": 2}, {"pp": 2}],
        "deepseek": [{"dp": 2}, {"dp": 2, "zero": 3}, {"pp": 2}],
        "llama, QLoRA": [{"dp": 2, "zero": 2}],
        "gemma3": [{"tp": 2}],
        "gemma4, checkpointed": [{"dp": 2, "zero": 3}],
        "qwen3.5": [{"dp": 2, "zero": 3}, {"pp": 2}],
    }
    return layout in also.get(model, [layout])


CASES = {
    f"{layout} {model}": (ranks, layout, model)
    for ranks, layouts in LAYOUTS.items()
    for layout in layouts
    for model in MODELS
    if is_tried(layout, model)
}


@pytest.fixture(scope="module")
def results(tiny):
    folders = {name: tiny(family, **changes) for name, (family, changes, _) in MODELS.items()}
    found = {name: five_steps(folders[name], **MODELS[name][2]) for name in MODELS}
    for ranks in LAYOUTS:
        cases = {key: case for key, (size, *case) in CASES.items() if size == ranks}
        found |= on(
            ranks, {key: (five_steps, [folders[m]], layout | MODELS[m][2]) for key, (layout, m) in cases.items()}
        )
    return found


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_five_steps_match_one_process(results, case):
    (gradients, metrics, weights, _), expected = results[case], results[CASES[case][2]]
    torch.testing.assert_close(gradients, expected[0], atol=2e-6, rtol=1e-4)
    for found, wanted in zip(metrics, expected[1], strict=True):
        assert found == pytest.approx(wanted, rel=1e-4)
    # A key's bias has no true gradient, so Adam moves it by rounding noise.
    errors = torch.cat(
        [(weights[name] - w).flatten() for name, w in expected[2].items() if not name.endswith("k.bias")]
    )
    assert errors.abs().mean() < 1e-7
    assert errors.abs().max() < 5e-4  # half a step: Adam magnifies the rounding of a gradient that is nearly 0


def test_zero_shares_out_the_state(results):
    alone = results["llama, tied"][3]
    held = [results[f"{layout} llama, tied"][3] / alone for layout in LAYOUTS[2][:4]]
    assert held == pytest.approx([1, 2 / 3, 1 / 2, 1 / 2], abs=0.01)
