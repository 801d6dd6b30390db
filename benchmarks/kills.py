"""Kills runs outright at random moments, resumes each, and compares its weights with an unbroken run's.

A save is over in milliseconds, so a moment is drawn in two parts: a phase of the run, and then a time within it.
"""

import math
import random
import shutil
import subprocess
import time
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from common import ENVIRONMENT, TUTELAGE, print_table, run

KILLS = 20
POLL_SECONDS = 0.0005
STAGES = "pretrain", "sft", "ppo"  # each starts from the model of the one before
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Phase(NamedTuple):
    begins: str  # a file that appears then
    ends: str


PHASES = {
    "start-up": Phase(".", "metrics.jsonl"),
    "steps": Phase("metrics.jsonl", "checkpoints/step-00000012.safetensors"),
    "a checkpoint's save": Phase("checkpoints/.step-{:08}.safetensors.partial", "checkpoints/step-{:08}.safetensors"),
    "the final save": Phase("checkpoints/step-00000012.safetensors", "config.json"),
    "the verdict": Phase("config.json", "report.html"),
}


class Kill(NamedTuple):
    stage: str
    phase: str
    same: bool


def _command(scratch: Path, stage: str, out: Path) -> list[str]:
    own = {
        "pretrain": ["--depth", 4, "--columns", "text=question+answer"],
        "sft": ["--model", scratch / "pretrain", "--dropout", 0.1],
        "ppo": ["--model", scratch / "sft", "--reward", "regex:.*e.*", "--max-tokens", 8, "--batch-size", 8],
    }
    data, usual = files("tutelage") / "bundled/support_desk.csv", ["--steps", 12, "--save-every", 3, "--eval-rows", 4]
    return list(map(str, [*TUTELAGE, stage, data, "--out", out, *usual, *own[stage]]))


def _start(scratch: Path, stage: str, out: Path) -> subprocess.Popen:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    quiet = subprocess.DEVNULL
    return subprocess.Popen(_command(scratch, stage, out), env=ENVIRONMENT | ONE_THREAD, stdout=quiet, stderr=quiet)


def _wait(process: subprocess.Popen, seconds: float, *for_any: Path) -> float:
    began = time.monotonic()
    while time.monotonic() - began < seconds and process.poll() is None and not any(map(Path.exists, for_any)):
        time.sleep(POLL_SECONDS)
    return time.monotonic() - began


def unbroken(scratch: Path, stage: str) -> dict[str, float]:
    """Runs a stage to its end, and gives the seconds that each phase took."""
    seen: dict[str, float] = {}
    names = {name.format(6) for phase in PHASES.values() for name in phase}
    with _start(scratch, stage, scratch / stage) as process:
        while process.poll() is None:
            seen |= {name: time.monotonic() for name in names - seen.keys() if (scratch / stage / name).exists()}
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(process.args)} failed.")
    ends = {name: seen[phase.ends.format(6)] for name, phase in PHASES.items()}
    return {name: ends[name] - seen.get(phase.begins.format(6), ends[name]) for name, phase in PHASES.items()}


def kill(scratch: Path, number: int, seconds: dict[str, dict[str, float]]) -> Kill:
    """A kill that comes after its phase has ended is drawn again, from the time that the phase then took."""
    chance, out = random.Random(number), scratch / f"killed-{number}"
    stage, phase = STAGES[number % len(STAGES)], list(PHASES)[number % len(PHASES)]
    step, longest = chance.choice([3, 6, 9, 12]), seconds[stage][phase]
    begins, ends = (out / name.format(step) for name in PHASES[phase])
    for _ in range(10):
        with _start(scratch, stage, out) as process:
            _wait(process, math.inf, begins, ends)
            waited = _wait(process, chance.uniform(0, longest), ends)
            process.kill()
        if begins.exists() and not ends.exists():
            break
        longest = waited
    else:
        raise SystemExit(f"No kill of {stage} fell within {phase}.")
    run([*_command(scratch, stage, out), "--resume"], ONE_THREAD)
    weights = {(folder / "model.safetensors").read_bytes() for folder in (out, scratch / stage)}
    return Kill(stage, phase, len(weights) == 1)


def report(kills: list[Kill]) -> None:
    made, same = (Counter((k.stage, k.phase) for k in kills if k.same or every) for every in (True, False))
    rows = [[phase, *(f"{same[stage, phase]} of {made[stage, phase]}" for stage in STAGES)] for phase in PHASES]
    title = f"Kills that resumed to the same bytes: {same.total()} of {made.total()}"
    print_table(title, [["Killed during", *STAGES], *rows])


def compare(scratch: Path) -> None:
    seconds = {stage: unbroken(scratch / "kills", stage) for stage in STAGES}
    report([kill(scratch / "kills", number, seconds) for number in range(KILLS)])
