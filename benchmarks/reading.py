"""Reading and encoding, from a hundred rows to a hundred thousand, and from short rows to long ones.

The rows are the bundled support desk's, numbered so that no two are alike. A long one is a conversation of several, or
one answer made of many.
"""

import csv
import json
import sys
import time
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

from common import TUTELAGE, print_table, run

MAX_LENGTH = 8192
FORMATS = {"CSV": "csv", "JSONL chats": "jsonl", "Excel": "xlsx", "Parquet": "parquet"}
# A name, the file's ending, its rows, the rounds in a row, and the desk's answers that make one answer.
JOBS = [
    *((name, ending, rows, 1, 1) for name, ending in FORMATS.items() for rows in (100, 100_000)),
    ("JSONL chats, one long answer", "jsonl", 1_000, 1, 135),
    ("JSONL chats, 75 rounds", "jsonl", 1_000, 75, 1),
]


def write(path: Path, rows: int, rounds: int, joined: int) -> None:
    with (files("tutelage") / "bundled/support_desk.csv").open(encoding="utf-8") as file:
        desk = list(csv.reader(file))[1:]
    answers = cycle(row[1] for row in desk)
    numbered = zip(range(rows * rounds), cycle(desk))
    pairs = [(f"{number}. {row[0]}", " ".join(islice(answers, joined))) for number, row in numbered]
    table = [("question", "answer"), *pairs]
    if path.suffix == ".jsonl":
        turns = (
            {"role": role, "content": text}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        )
        path.write_text("".join(json.dumps({"messages": list(islice(turns, 2 * rounds))}) + "\n" for _ in range(rows)))
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)
    elif path.suffix == ".xlsx":
        import xlsxwriter

        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(table):
                sheet.write_row(number, 0, row)
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(list(zip(*pairs, strict=True)), names=list(table[0])), path)


def as_training_does(path: Path, model: str) -> dict[str, float]:
    """The seconds of a job's two steps, after the imports."""
    from tutelage.console import Terminal
    from tutelage.methods.job import Job, read_rows
    from tutelage.methods.stages import SFT
    from tutelage.options import SftOptions

    options = SftOptions(model=model, out=path.with_suffix(".out"), max_length=MAX_LENGTH)
    began = time.perf_counter()
    rows = read_rows(SFT.kinds, [path], options, Terminal())
    reading = time.perf_counter() - began
    job = Job(SFT, rows, options, Terminal())
    began = time.perf_counter()
    job.encode(job.original)
    encoding = time.perf_counter() - began
    tokens = sum(len(example.tokens) for example in job.train.examples + job.held.examples)
    return {"reading": reading, "encoding": encoding, "tokens": tokens}


def measure(model: str, scratch: Path, jobs: list[tuple[str, str, int, int, int]] = JOBS) -> None:
    table = [["File", "Rows", "Tokens a row", "Reading, s", "Encoding, s", "Tokens/s", "`inspect`, s", "Its peak, MB"]]
    for name, ending, rows, *shape in jobs:
        path = scratch / f"rows.{ending}"
        run([sys.executable, __file__, "write", path, rows, *shape])  # here, it would add to the others' peak memory
        job = run([sys.executable, __file__, "time", path, model]).json()
        began = time.perf_counter()
        peak = run([*TUTELAGE, "inspect", path, "--model", model, "--max-length", MAX_LENGTH]).peak_mb
        whole = time.perf_counter() - began
        counts = [f"{rows:,}", f"{job['tokens'] / rows:,.0f}"]
        steps = [f"{job['reading']:.2f}", f"{job['encoding']:.2f}", f"{job['tokens'] / job['encoding']:,.0f}"]
        table.append([name, *counts, *steps, f"{whole:.1f}", f"{peak:,.0f}"])
    print_table("Reading and encoding", table)


if __name__ == "__main__":
    step, path, *rest = sys.argv[1:]
    if step == "write":
        write(Path(path), *map(int, rest))
    else:
        print(json.dumps(as_training_does(Path(path), *rest)))
