import pytest
import torch
from tiny import ALIGNED, our_logits, random_tokens

from tutelage.engine.engine import Engine, Request
from tutelage.engine.loading import load_for_serving
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError
from tutelage.formats.hub import locate

WINDOW, KEPT, STRIDE = 128, 16, 32


def seen(tokens):
    """The tokens in the window."""
    return tokens[:KEPT] + tokens[KEPT + max(0, -(-(len(tokens) - WINDOW) // STRIDE) * STRIDE) :]


@pytest.mark.parametrize("prompt", [20, 300])
@pytest.mark.parametrize(("quant", "tolerance"), [("none", 1e-4), ("int8", 0.03)])
@pytest.mark.parametrize("family", ["llama", "yarn", "deepseek", "phi3", "qwen3"])
def test_with_one_layer_sliding_equals_reading_the_kept_tokens_afresh(tiny, family, quant, tolerance, prompt):
    folder = tiny(family, num_hidden_layers=1, **ALIGNED if family == "qwen3" else {})
    model, tokens, rows = load_for_serving(locate(folder), quant), random_tokens(600), []

    def follow(logits):
        rows.append(torch.tensor(logits))
        return tokens[prompt + len(rows) - 1]

    Engine(model, slots=1, window=WINDOW).complete([Request(tokens[:prompt], follow, 600 - prompt)])
    for length in range(prompt, 600, 23):  # after a slide there are over 96 tokens, so Phi's stay long
        expected = our_logits(model, seen(tokens[:length]))[-1]
        assert (rows[length - prompt] - expected).abs().mean() / expected.std() < tolerance


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize(("layers", "pages"), [(2, 0), (1, 17)], ids=["roomy", "preempted"])
def test_sliding_spoils_no_page_that_another_request_shares(tiny, quant, layers, pages):
    model = load_for_serving(locate(tiny(num_hidden_layers=layers)), quant)

    def answers(engine, seeds):
        requests = [Request(random_tokens(100), Sampler(SamplingParams(seed=seed)), 20 + 30 * seed) for seed in seeds]
        return [[output.token for output in outputs] for outputs in engine.complete(requests)]

    engine = Engine(model, pages * {"none": 8192, "int8": 4096}[quant] or 2**30, window=WINDOW)
    together, again = answers(engine, range(5)), answers(engine, [0])
    assert engine.scheduler.pool.available == engine.scheduler.pool.count
    assert bool(engine.scheduler.preemptions) == bool(pages)
    alone = [answers(Engine(model, window=WINDOW), [seed])[0] for seed in range(5)]
    assert again == alone[:1]
    if quant == "none" or not pages:  # keys that are computed again round differently from those that were turned
        assert together == alone


def test_a_model_with_absolute_positions_is_refused(tiny):
    with pytest.raises(UserError, match="absolute positions"):
        Engine(load_for_serving(locate(tiny("gpt2")), "none"), window=WINDOW)
