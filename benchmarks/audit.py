"""How many wrong labels `tutelage audit` finds: flip a tenth of a sample's labels, and count them at the list's top.

python benchmarks/audit.py train.csv --rows 1000 --seeds 5
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import mean

import tutelage
from tutelage.data.reader import position, read
from tutelage.data.split import sample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+")
parser.add_argument("--columns")
parser.add_argument("--rows", type=int, default=1000)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--alike", action="store_true", help="flip to a label whose name shares a word, where there is one")
arguments = parser.parse_args()
pairs = [(row.prompt[-1]["content"], *row.answers) for row in read(arguments.data, columns=arguments.columns).rows]
labels = sorted({label for _, label in pairs})


def audit(rows: list[tuple[str, str]]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"prompt": prompt, "completion": label}) + "\n" for prompt, label in rows)
        (path := Path(folder, "rows.jsonl")).write_text("".join(lines))
        return tutelage.audit(path, out=Path(folder, "list.jsonl")).findings


results = []
for seed in range(100, 100 + arguments.seeds):  # the method was chosen on lower seeds
    rows, chance = list(sample(pairs, arguments.rows, seed)), random.Random(f"flips {seed}")
    before, right = len(audit(rows)), {i: rows[i][1] for i in chance.sample(range(len(rows)), len(rows) // 10)}
    for i, label in right.items():
        others = [other for other in labels if other != label]
        alike = [other for other in others if arguments.alike and set(other.split("_")) & set(label.split("_"))]
        rows[i] = rows[i][0], chance.choice(alike or others)
    start, findings = time.process_time(), audit(rows)
    top = {position(finding["place"]) - 1: finding["suggestion"] for finding in findings[: len(right)]}
    found = top.keys() & right
    mended = mean(top[i] == right[i] for i in found)
    results.append((len(found) / len(right), mended, len(findings), before, time.process_time() - start))

names = "flips found", "right suggestions", "rows listed", "rows listed before flipping", "CPU seconds"
for name, values in zip(names, zip(*results, strict=True), strict=True):
    print(f"{name}: {mean(values):.3g} ({min(values):.3g} to {max(values):.3g})")
