"""What the benchmarks share."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tutelage.threads import SHORT_SPIN

THREADS = 2
# Importing Tutelage sets these. They are for our side alone: a peer's threads wait as they do by default.
OUR_SETTINGS = {name: os.environ.pop(name) for name in SHORT_SPIN if name in os.environ}
ANSWER_TOKENS, GROUP = 64, 8  # in RL
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": str(THREADS), "HF_HUB_DISABLE_TELEMETRY": "1"}
TUTELAGE = [sys.executable, "-m", "tutelage"]


@dataclass(frozen=True)
class Finished:
    output: str
    peak_mb: float  # resident, over the process's whole life

    def json(self) -> dict:
        return json.loads(self.output.splitlines()[-1])


@dataclass(frozen=True)
class Comparison:
    """One piece of work, with each side's runs."""

    work: str
    model: str
    unit: str
    peer: str
    ours: list[float]
    theirs: list[float]
    quant: str = ""

    @property
    def ratio(self) -> float:
        """Of our median to the peer's."""
        return statistics.median(self.ours) / statistics.median(self.theirs)


def run(command: Sequence[object], environment: dict[str, str] | None = None) -> Finished:
    """Run a program in a process of its own, so that its peak memory is its own."""
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=ENVIRONMENT | (environment or {}),
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()[-2000:]}")
    return Finished(output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


@contextmanager
def server(model: object, quant: str, *flags: object) -> Iterator[int]:
    """`tutelage serve`, and its port. What it logs is shown at the end."""
    command = [*TUTELAGE, "serve", str(model), "--quant", quant, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT | OUR_SETTINGS) as process:
        try:
            yield next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)/v1", line)))
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


def rounded_int4(model: str | Path, folder: Path) -> Path:
    """Saves a model rounded to nearest, as llama.cpp's Q4_0 is. `--quant int4` would calibrate a small one."""
    from tutelage.engine.loading import load_for_serving
    from tutelage.formats.hf_model import raw_config
    from tutelage.formats.hf_text import load_encoder, save_encoder
    from tutelage.formats.hub import locate
    from tutelage.formats.quantized import save_quantized

    source = locate(model)
    folder.mkdir(exist_ok=True)
    save_encoder(folder, load_encoder(source), source)
    save_quantized(folder, load_for_serving(source, "int4"), raw_config(source), 4)
    return folder


def spread(values: Iterable[float]) -> str:
    """The median, and the range where there are several."""
    values = sorted(values)
    middle = statistics.median(values)
    median, least, most = (f"{x:,.{int(middle < 100)}f}" for x in (middle, values[0], values[-1]))
    return f"{median} ({least}-{most})" if least != most else median


def print_table(title: str, rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    print(f"\n## {title}\n", lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n", flush=True)
