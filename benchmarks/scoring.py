"""`tutelage eval --quant none` beside the same scoring on `transformers`, batched. Both times include loading."""

import time
from collections.abc import Callable
from pathlib import Path

import public_data
import torch
from common import print_table

import tutelage

ROWS, BATCHES, TRIAL = 500, (8, 16, 32), 96
Pair = tuple[str, str]  # a context and its continuation


@torch.inference_mode()
def _their_loglikelihoods(name: str, pairs: list[Pair], batch: int) -> list[tuple[float, bool]]:
    """Each continuation's log-probability, and whether it is the greedy one. Only the needed logits are computed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    rows = [
        (tokenizer.encode(context + continuation), len(tokenizer.encode(context))) for context, continuation in pairs
    ]
    order, scored = sorted(range(len(rows)), key=lambda i: len(rows[i][0])), {}  # so that there is little padding
    for start in range(0, len(order), batch):
        own = order[start : start + batch]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i][0][:-1]) for i in own], batch_first=True)
        hidden = model.base_model(ids, use_cache=False).last_hidden_state
        wanted = [hidden[at, rows[i][1] - 1 : len(rows[i][0]) - 1] for at, i in enumerate(own)]
        logprobs = model.lm_head(torch.cat(wanted)).log_softmax(-1).split(list(map(len, wanted)))
        for i, each in zip(own, logprobs, strict=True):
            targets = torch.tensor(rows[i][0][rows[i][1] :])
            scored[i] = each.gather(1, targets[:, None]).sum().item(), bool((each.argmax(1) == targets).all())
    return [scored[i] for i in range(len(rows))]


def _timed(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def _row(name: str, path: Path, metric: str, pairs: list[Pair], accuracy: Callable[[list], float]) -> list[str]:
    _their_loglikelihoods(name, pairs[:2], 2)  # its imports are not timed
    trial = sorted(pairs, key=lambda pair: len(pair[0]))[len(pairs) // 2 :][:TRIAL]  # of about the median length
    batch = min(BATCHES, key=lambda size: _timed(lambda: _their_loglikelihoods(name, trial, size))[0])
    their_seconds, scored = _timed(lambda: _their_loglikelihoods(name, pairs, batch))
    seconds, report = _timed(lambda: tutelage.evaluate(name, path, quant="none"))
    accuracies = (f"{value:.1%}" for value in (getattr(report, metric).model.value, accuracy(scored)))
    return [
        f"{name} on {path.stem}",
        *accuracies,
        f"{seconds:.1f}",
        f"{their_seconds:.1f}",
        f"{their_seconds / seconds:.2f}x",
    ]


def compare(data: Path, model: str, scratch: Path) -> None:
    passages = public_data.read(data / "lambada/lambada_openai.jsonl")[:ROWS]
    questions = public_data.read(data / "arc_easy/arc_easy.jsonl")[:ROWS]

    def right_choices(scored: list[tuple[float, bool]]) -> float:
        rest = iter(scored)
        scores = [[next(rest)[0] for _ in row["choices"]] for row in questions]
        return sum(own.index(max(own)) == row["gold"] for own, row in zip(scores, questions, strict=True)) / ROWS

    words = [(row["context"], " " + row["continuation"]) for row in passages]
    choices = [(row["query"] + "\nAnswer:", " " + choice) for row in questions for choice in row["choices"]]
    lambada, arc = (
        public_data.write(scratch / "LAMBADA.jsonl", passages),
        public_data.write(scratch / "ARC-Easy.jsonl", questions),
    )
    table = [
        ["", "Our accuracy", "Theirs", "Our seconds", "Theirs", "Speed"],
        _row("openai-community/gpt2", lambada, "last_word", words, lambda scored: sum(hit for _, hit in scored) / ROWS),
        _row(model, arc, "choice", choices, right_choices),
    ]
    print_table(f"Scoring {ROWS} rows", table)
