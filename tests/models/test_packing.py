import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import family_of_rows, ours, random_tokens, theirs, whole

from tutelage.batch import Example, micro_batches, pack
from tutelage.train import logprobs
from tutelage.train.logprobs import target_logprobs


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "llama-biases", "mistral", "qwen2", "qwen3", "deepseek", "deepseek-lite"]
)
def test_packed_rows_have_the_values_and_gradients_of_separate_ones_in_transformers(tiny, family, share, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 1)
    examples, model, reference = family_of_rows(), ours(tiny(family)), theirs(tiny(family))
    expected = []
    for example in examples:
        tokens, targets = torch.tensor(example.tokens), torch.tensor(example.targets)
        expected.append(reference(tokens[None]).logits[0].log_softmax(-1)[targets - 1, tokens[targets]])
    found = target_logprobs(model, pack(examples, share=share))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)

    weights = torch.linspace(-1, 1, len(found))
    (found @ weights).backward()
    (torch.cat(expected) @ weights).backward()
    # Every other gradient reaches the embedding's, and the total shows one that is missing.
    torch.testing.assert_close(
        model.embedding.weight.grad, reference.get_input_embeddings().weight.grad, atol=2e-3, rtol=1e-3
    )
    ours_total, their_total = (
        sum(p.grad.abs().sum().item() for p in m.parameters() if p.grad is not None) for m in (model, reference)
    )
    assert ours_total == pytest.approx(their_total, rel=1e-5)


def test_a_shared_prefix_is_stored_once():
    prefix = random_tokens(64)
    examples = [whole(prefix + random_tokens(9, seed)) for seed in range(1, 5)]
    assert len(pack(examples).tokens) == 64 + 4 * 8
    assert len(pack(examples, share=False).tokens) == 4 * 72


def test_three_prompt_tokens_two_answer_tokens_and_an_end_give_three_targets():
    batch = pack([Example([10, 11, 12, 20, 21, 2], [3, 4, 5])])
    assert batch.tokens[batch.sources].tolist() == [12, 20, 21]
    assert batch.targets.tolist() == [20, 21, 2]


def context_of(batch, index):
    """The tokens that one token of a batch sees."""
    segment = next(segment for segment in batch.segments if segment.start <= index < segment.stop)
    before = [] if segment.parent is None else context_of(batch, batch.segments[segment.parent].stop - 1)
    return before + batch.tokens[segment.start : index + 1].tolist()


@given(st.lists(st.lists(st.sampled_from([1, 1, 1, 2]), min_size=2, max_size=20), min_size=1), st.integers(1, 60))
def test_each_target_is_predicted_once_from_its_own_context(rows, budget):
    found = []
    for batch in micro_batches([whole(row) for row in rows], budget):
        for source, target in zip(batch.sources.tolist(), batch.targets.tolist(), strict=True):
            found.append([*context_of(batch, source), target])
            assert batch.positions[source] == len(found[-1]) - 2
    assert sorted(found) == sorted(row[:end] for row in rows for end in range(2, len(row) + 1))
