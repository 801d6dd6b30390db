"""Each training stage beside TRL's: the same rows and, unless all is trained, LoRA of rank 16 on every matrix."""

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import public_data
from common import OUR_SETTINGS, TUTELAGE, Comparison, run
from public_data import write

from tutelage.backends.cpu.train.autograd import NATIVE_BF16
from tutelage.data.reader import read
from tutelage.data.rows import Row
from tutelage.data.stages import PROMPTS
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate

BATCH, ACCUMULATE, BY_LENGTH = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    {"train_sampling_strategy": "group_by_length"},
)
_PAIRS = [{BATCH: 2, ACCUMULATE: 4}, {BATCH: 1, ACCUMULATE: 8}]  # larger batches lose more to padding than they gain
_ROLLOUTS = [{BATCH: 16}, {BATCH: 4, ACCUMULATE: 4}]
PRETRAINING_ROWS, PRETRAINING_STEPS = 4, 40
TRL_SETTINGS = {
    "sft": [
        {BATCH: 1, "packing": True, "max_length": 512},
        {BATCH: 1, ACCUMULATE: 8},
        {BATCH: 8, "padding_free": True},
        {BATCH: 8} | BY_LENGTH,
    ],
    "pretrain": [{BATCH: PRETRAINING_ROWS}, {BATCH: 1, ACCUMULATE: PRETRAINING_ROWS}],
    "dpo": _PAIRS,
    "reward": _PAIRS,
    "grpo": _ROLLOUTS,
    "ppo": _ROLLOUTS,
}
# With these, glibc stops handing pages back and faulting them in again on each step.
KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**32 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}
LAST_TRL_WITH_PPO = "trl==1.12.0"
PAIRS, TRIAL_SHARE = 32, 8
COMPILE_SECONDS = 900  # after which a trial of torch.compile is given up


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float
    settings: dict


def _time(script: str, stage: str, rows: Path, model: str, trials: list[dict], environment: dict) -> Timing:
    """The fastest of some settings, which one process tries in turn."""
    command = [sys.executable, Path(__file__).with_name(script), stage, rows, model, *map(json.dumps, trials)]
    finished = run(command, environment)
    timings = [Timing(s, finished.peak_mb, each) for s, each in zip(finished.json()["seconds"], trials, strict=True)]
    print(*(f"{script} {stage} {timing}" for timing in timings), sep="\n", file=sys.stderr, flush=True)
    return min(timings, key=lambda timing: timing.seconds)


def ours(stage: str, rows: Path, model: str, settings: dict) -> Timing:
    return _time("our_side.py", stage, rows, model, [settings], OUR_SETTINGS)


def _tuned_trl(stage: str, rows: Path, model: str, precision: str, fixed: dict, path: dict) -> Callable[[], Timing]:
    """TRL with its fastest batch shape, allocator setting and `torch.compile` or none, as found on a part of the work.

    It takes bf16 only where the processor has instructions for it, since torch's emulation is far slower than fp32.
    """
    bf16, lines = precision != "fp32" and NATIVE_BF16, public_data.read(rows)
    fixed = fixed | {"dtype": "bfloat16" if bf16 else "float32", "bf16": bf16}
    online = stage in ("grpo", "ppo")
    part = rows if online else write(rows.with_name("part.jsonl"), lines[: max(8, len(lines) // TRIAL_SHARE)])
    brief = {"rl_steps": 1} if online else {}

    def trl(rows: Path, trials: list[dict], allocator: dict) -> Timing:
        return _time("trl_peer.py", stage, rows, model, [fixed | each for each in trials], allocator | path)

    best = trl(part, [each | brief for each in TRL_SETTINGS[stage]], KEEP_PAGES)
    allocator = KEEP_PAGES if best.seconds < trl(part, [best.settings | {"limit": best.seconds}], {}).seconds else {}
    compiled = best.settings | {"torch_compile": True}
    if trl(part, [compiled | {"limit": COMPILE_SECONDS}, compiled], allocator).seconds < best.seconds:
        best = replace(best, settings=compiled)
    settings = {key: value for key, value in best.settings.items() if key not in brief}
    return lambda: trl(rows, [settings] * (1 + ("torch_compile" in settings)), allocator)  # the first run compiles


def _compare(
    work: str, model: str, amount: tuple[float, str], us: Callable[[], Timing], them: Callable[[], Timing]
) -> list[Comparison]:
    """We run before and after TRL, so that a slow spell of the machine falls on both."""
    first, theirs, second = us(), them(), us()
    sides, (size, unit), name = ([first, second], [theirs]), amount, Path(model).name
    return [
        Comparison(work, name, unit, "TRL", *([size / timing.seconds for timing in side] for side in sides)),
        Comparison(work, name, "MB", "TRL", *([timing.peak_mb for timing in side] for side in sides)),
    ]


def sft(data: Path, model: str, rows: int, scratch: Path, precision: str, full: bool = False) -> list[Comparison]:
    """One epoch with no evaluation on either side. Tokens are the rows' own, template included."""
    chosen, encoder = random.Random(0).sample(read([data]).rows, rows), load_encoder(locate(model))
    path = write(scratch / "sft.jsonl", map(Row.as_json, chosen))
    return _compare(
        f"{'Full fine-tuning' if full else 'SFT with LoRA'}, {rows} rows of {data.parent.name.capitalize()}",
        model,
        (sum(len(encoder.example(row.messages).tokens) for row in chosen), "tokens/s"),
        partial(ours, "sft", path, model, {"epochs": 1, "precision": precision, "full": full}),
        _tuned_trl("sft", path, model, precision, {"full": full}, {}),
    )


def pretrain(data: Path, scratch: Path, precision: str) -> list[Comparison]:
    """The `llama` preset at the largest depth that is chosen unasked. We use Muon, and TRL the cheaper AdamW."""
    text, start = data / "tinyshakespeare/input.txt", scratch / "llama preset"
    run([*TUTELAGE, "pretrain", text, "--depth", 8, "--steps", 1, "--eval-rows", 0, "--out", start, "--overwrite"])
    ids, length = load_encoder(locate(start)).tokenizer.ids(text.read_text()), load_config(locate(start)).max_seq_len
    count = PRETRAINING_ROWS * PRETRAINING_STEPS
    rows = write(scratch / "ids.jsonl", ({"input_ids": ids[row * length :][:length]} for row in range(count)))
    settings = {"depth": 8, "steps": PRETRAINING_STEPS, "batch_size": PRETRAINING_ROWS, "precision": precision}
    return _compare(
        f"Pretraining, rows of {length} tokens",
        str(start),
        (count * length, "tokens/s"),
        partial(ours, "pretrain", text, "", settings),
        _tuned_trl("pretrain", rows, str(start), precision, {"full": True}, {}),
    )


def _pairs(data: Path, scratch: Path, count: int) -> Path:
    path = write(scratch / "pairs.jsonl", random.Random(0).sample(public_data.qa_pairs(data), count))
    return write(path, map(Row.as_json, read([path]).rows))


def _gsm8k_prompts(data: Path, scratch: Path, count: int) -> Path:
    rows = read([data / "gsm8k/train_first2000.jsonl"], PROMPTS).rows[:count]
    return write(scratch / "prompts.jsonl", map(Row.as_json, rows))


def preferences(data: Path, model: str, scratch: Path, precision: str, stage: str) -> list[Comparison]:
    rows = _pairs(data, scratch, PAIRS)
    return _compare(
        f"{'DPO' if stage == 'dpo' else 'Reward model'}, {PAIRS} pairs of qa_feedback",
        model,
        (60 * PAIRS, "pairs/min"),
        partial(ours, stage, rows, model, {"epochs": 1, "precision": precision}),
        _tuned_trl(stage, rows, model, precision, {}, {}),
    )


def grpo(data: Path, model: str, scratch: Path, precision: str) -> list[Comparison]:
    rows = _gsm8k_prompts(data, scratch, 2)
    return grpo_step("GRPO, 2 GSM8K prompts x 8 answers", rows, model, precision, {})


def grpo_step(work: str, rows: Path, model: str, precision: str, fixed: dict) -> list[Comparison]:
    """Both sides get the settings in `fixed`."""
    us = partial(ours, "grpo", rows, model, fixed | {"precision": precision})
    return _compare(work, model, (60, "steps/min"), us, _tuned_trl("grpo", rows, model, precision, fixed, {}))


def ppo(data: Path, model: str, scratch: Path, precision: str) -> list[Comparison]:
    """Both sides use one briefly trained reward model. Our critic is a LoRA; TRL's is always fully trained."""
    scorer, old_trl, rows = scratch / "scorer", scratch / "old-trl", _gsm8k_prompts(data, scratch, 16)
    run([*TUTELAGE, "reward", _pairs(data, scratch, 8), "--model", model, "--steps", 2, "--out", scorer, "--overwrite"])
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", old_trl, LAST_TRL_WITH_PPO])
    us = partial(ours, "ppo", rows, model, {"precision": precision, "reward": str(scorer)})
    them = _tuned_trl("ppo", rows, model, precision, {"reward": str(scorer)}, {"PYTHONPATH": str(old_trl)})
    return _compare("PPO, 16 GSM8K prompts", model, (60, "steps/min"), us, them)
