"""What every model family has to pass, given the folder of a tiny random model of it."""

import torch
from peft import PeftModel
from tiny import (
    cached_and_uncached_differ_by,
    family_of_rows,
    our_logits,
    ours,
    random_tokens,
    their_logits,
    theirs,
    whole,
)

import tutelage
from tutelage.batch import pack
from tutelage.train.logprobs import target_logprobs
from tutelage.train.run import read_metrics

TOKENS = random_tokens(90)
QUICK = {"precision": "fp32", "eval_rows": 0}


def moved_by_gradient(model):
    """Weights plus their gradients can be saved, and so compared under our names."""
    for weight in model.parameters():
        weight.data += 0 if weight.grad is None else weight.grad
    return model


def their_logprobs(folder):
    return their_logits(theirs(folder), TOKENS).log_softmax(-1)[range(89), TOKENS[1:]]


def assert_peft_agrees(start, tuned):
    merged, base = their_logits(theirs(tuned), TOKENS), theirs(start)
    assert (merged - their_logits(base, TOKENS)).abs().mean() > 0.02
    for folder in tuned, tuned / "adapter":
        torch.testing.assert_close(our_logits(ours(folder), TOKENS), merged, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        their_logits(PeftModel.from_pretrained(base, tuned / "adapter"), TOKENS), merged, atol=2e-4, rtol=0
    )


def assert_goes_through_everything(start, colours, tmp_path):
    """Logits and gradients as in transformers, then cached decoding, SFT, GRPO, and serving in INT8."""
    examples = family_of_rows()
    reference, expected = theirs(start), []
    for example in examples:
        tokens, targets = torch.tensor(example.tokens), torch.tensor(example.targets)
        expected.append((reference(tokens[None, :-1]).logits[0] / 0.7).log_softmax(-1)[targets - 1, tokens[targets]])
    weights = torch.linspace(-0.1, 0.1, len(expected := torch.cat(expected)))
    (expected @ weights).backward()
    moved_by_gradient(reference).save_pretrained(tmp_path / "moved")
    for share in False, True:
        found = target_logprobs(model := ours(start), pack(examples, share=share), 0.7)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        (found @ weights).backward()
        moved = moved_by_gradient(model).state_dict(), ours(tmp_path / "moved").state_dict()
        torch.testing.assert_close(*moved, atol=1e-3, rtol=1e-3)
    assert cached_and_uncached_differ_by(ours(start)) < 1e-5
    engine = tutelage.load(start, quant="none").engine
    stepped = torch.stack([torch.tensor(logits) for logits in engine.logits(TOKENS)])
    torch.testing.assert_close(stepped, their_logits(theirs(start), TOKENS), atol=2e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(engine.score([whole(TOKENS)])[0]), their_logprobs(start), atol=2e-4, rtol=0)

    tuned = tutelage.sft(colours, model=start, out=tmp_path / "sft", steps=6, lr=1e-2, **QUICK).out
    losses = [line["loss"] for line in read_metrics(tuned)]
    assert losses[-1] < losses[0] - 0.3
    assert_peft_agrees(start, tuned)

    settings = {"steps": 1, "batch_size": 2, "group_size": 4, "max_tokens": 8, "lr": 1e-2, "eval_rows": 0}
    rewarded = tutelage.grpo(
        colours, model=tuned, out=tmp_path / "grpo", reward=lambda text, _: len(text), **settings
    ).out
    assert 0 < (our_logits(ours(rewarded), TOKENS) - our_logits(ours(tuned), TOKENS)).abs().mean() < 2

    tutelage.quantize(rewarded, quant="int8", out=tmp_path / "int8")
    direct, stored = (
        tutelage.load(each, quant="int8").engine.score([whole(TOKENS)]) for each in (rewarded, tmp_path / "int8")
    )
    exact = their_logprobs(rewarded)
    assert stored == direct
    assert (torch.tensor(direct[0]) - exact).abs().mean() < 0.1 * exact.std()


def assert_llama_cpp_agrees(start, tmp_path):
    """Returns llama.cpp's model."""
    from llama_cpp import Llama

    path, tokens = tutelage.export(start, gguf=tmp_path / "model.gguf", quant="none"), random_tokens(100)
    llama = Llama(str(path), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1)
    llama.eval(tokens)
    found, expected = torch.tensor(llama.scores[:100]), our_logits(ours(start), tokens)
    assert (found - expected).abs().mean() < 2e-3 * expected.std()  # its cache is in 16 bits
    assert (expected.amax(1) - expected[range(100), found.argmax(1)]).max() < 0.005  # only a near tie may differ
    return llama
