"""What comes before the work: the time to `--help` and to a first token, and the memory that a server holds."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import quoting
from common import ENVIRONMENT, TUTELAGE, Comparison, print_table, run, server, spread
from serving import QUESTION, STREAMS, timed_request

ROUNDS = 3
_PEER = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
prompt = tokenizer.apply_chat_template({QUESTION}, add_generation_prompt=True, return_tensors="pt")
print(model.generate(**prompt, max_new_tokens=1)[0, -1], flush=True)
"""


def _help_seconds() -> float:
    start = time.perf_counter()
    run([*TUTELAGE, "--help"])
    return time.perf_counter() - start


def _our_seconds(model: str) -> float:
    start = time.perf_counter()
    with server(model, "auto") as port:
        return timed_request(port, QUESTION, max_tokens=1).first - start


def _their_seconds(model: str) -> float:
    """A script, which has no server to start."""
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", _PEER, model], env=ENVIRONMENT, **pipes) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start


def _resident_mb(model: str) -> float:
    """After STREAMS concurrent requests."""
    with server(model, "int4"):  # a first start calibrates the model in fp32, and later ones load the cached result
        pass
    chats = [[{"role": "user", "content": quoting.REQUESTS[n % len(quoting.REQUESTS)]}] for n in range(STREAMS)]
    with server(model, "int4") as port, ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda chat: timed_request(port, chat, max_tokens=128), chats))
        [process] = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        return process.memory_info().rss / 2**20


def compare(model: str, rounds: int = ROUNDS) -> list[Comparison]:
    """The first launch of each side, which fills caches on the disk, is not counted."""
    launches = [(_our_seconds(model), _their_seconds(model)) for _ in range(1 + rounds)][1:]
    ours, theirs = map(list, zip(*launches, strict=True))
    found = [
        Comparison("`tutelage --help`", model, "ms", "", [1000 * _help_seconds() for _ in range(rounds)], []),
        Comparison(
            "From launch to first token",
            model,
            "ms",
            "transformers",
            *([1000 * s for s in side] for side in (ours, theirs)),
        ),
        Comparison("Resident memory while serving", model, "MB", "", [_resident_mb(model)], [], "int4"),
    ]
    table = [
        [
            f"{row.work}, {row.unit}",
            spread(row.ours),
            *([spread(row.theirs), f"{row.ratio:.2f}"] if row.theirs else ["", ""]),
        ]
        for row in found
    ]
    print_table(f"Starting {model}", [["", "Tutelage", "transformers", "Ratio"], *table])
    return found
