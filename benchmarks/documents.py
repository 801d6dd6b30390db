"""Starting from documents, on XQuAD, or from a few examples, on CLINC150.

Each is a part of run.py. Run this file itself to choose another teacher or a smaller scale.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from common import TUTELAGE, print_table, run, server
from openai import OpenAI
from public_data import read, write

from tutelage.console import SILENT
from tutelage.data.split import sample
from tutelage.documents.index import Index
from tutelage.documents.prompt import declines
from tutelage.documents.spans import contains, words
from tutelage.options import DEFAULT_MODEL

DECLINE = "The handbook does not say."
MAX_WORDS, PAGE_WORDS, EXAMPLES = 30, 500, 3


@dataclass(frozen=True)
class Scale:
    teacher: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    rows: int | None = None  # to ask the teacher for
    steps: int | None = None
    questions: int | None = None  # of each kind, to test on
    pages: int = 10_000


FULL = Scale()


def _flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]


def _minutes(*arguments: object) -> float:
    """Runs a command, and shows its result."""
    began = time.perf_counter()
    print(run([*TUTELAGE, *arguments]).output, flush=True)
    return (time.perf_counter() - began) / 60


def _answers(model: object, questions: list[str], scratch: Path, *flags: object) -> list[str]:
    def one(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(model="gpt-4", messages=messages, max_tokens=64, temperature=0)
        return reply.choices[0].message.content.strip()

    with server(model, "auto", "--workspace", scratch / "ratings", *flags) as port, ThreadPoolExecutor(16) as pool:
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        return list(pool.map(one, questions))


def _paragraphs_asked(handbook: Path, rows: list[dict]) -> list[str]:
    """The file does not say which paragraph each question was written on, but it follows their order.

    So this takes the order-keeping assignment in which most answers, and then most words, are in their paragraphs.
    """
    paragraphs = [text for text in handbook.read_text("utf-8").split("\n\n") if not text.startswith("# ")]
    vocabularies, paths = [set(words(text)) for text in paragraphs], [(0, [])] * len(paragraphs)
    for row in rows:
        asked, before = set(words(row["question"])), accumulate(paths, max)
        paths = [
            (score + 100 * (row["answer"] in text) + len(asked & known), [*path, text])
            for (score, path), text, known in zip(before, paragraphs, vocabularies, strict=True)
        ]
    return max(paths)[1]


def _recall(index: Index, handbook: Path, rows: list[dict]) -> list[bool]:
    """The right passage is the part of the question's own paragraph that holds its answer."""

    def is_right(text: str, row: dict, paragraph: str) -> bool:
        return any(row["answer"] in line and contains(paragraph, line) for line in text.splitlines())

    return [
        any(is_right(passage.text, row, paragraph) for passage in index.search(row["question"]))
        for row, paragraph in zip(rows, _paragraphs_asked(handbook, rows), strict=True)
    ]


def retrieval(data: Path, model: str, scratch: Path, scale: Scale = FULL) -> None:
    """Passages' size and number were chosen on the even questions. Other pages repeat WikiText-2 and Dolly."""
    handbook, rows = data / "xquad/handbook.md", read(data / "xquad/questions.jsonl")
    texts = (data / "wikitext2/wiki.test.raw").read_text("utf-8").splitlines()
    texts = [
        text for text in [*texts, *(row["context"] for row in read(data / "dolly/dolly_4000.jsonl"))] if text[200:]
    ]
    (folder := scratch / f"pages-{scale.pages}").mkdir(exist_ok=True)
    generator = random.Random(0)
    for number in range(scale.pages // 20):
        chosen, size = [], 0
        while size < 20 * PAGE_WORDS:
            chosen.append(text := generator.choice(texts))
            size += len(text.split())
        (folder / f"{number}.txt").write_text("\n\n".join(chosen), "utf-8")

    table = [["Documents", "Passages", "Read in", "Right passage", "Odd questions only", "Median", "99th percentile"]]
    for name, paths in ("The handbook", [handbook]), (f"With {scale.pages:,} other pages", [handbook, folder]):
        began = time.process_time()
        index = Index(paths, SILENT)
        seconds, times = time.process_time() - began, []
        for row in rows:
            began = time.process_time()
            index.search(row["question"])
            times.append(1000 * (time.process_time() - began))
        hits = _recall(index, handbook, [row for row in rows if row["answer"]])
        shares = (f"{statistics.mean(own):.1%} of {len(own)}" for own in (hits, hits[1::2]))
        delays = (f"{ms:.1f} ms" for ms in (statistics.median(times), statistics.quantiles(times, n=100)[-1]))
        table.append([name, f"{len(index.passages):,}", f"{seconds:.1f} s", *shares, *delays])
    print_table("Retrieval, in CPU time", table)


def xquad(data: Path, model: str, scratch: Path, scale: Scale = FULL) -> None:
    """Only the handbook is given to the teacher. The questions are read after all training."""
    handbook, out, closed = data / "xquad/handbook.md", scratch / "xquad", scratch / "xquad-closed-book"
    common = "--overwrite", *_flags(model=model, decline=DECLINE, steps=scale.steps)
    teaching = _flags(teacher=scale.teacher, max_rows=scale.rows)
    minutes = _minutes("sft", handbook, "--out", out, *common, *teaching)
    _minutes("sft", f"{out}.private/generated/rows.jsonl", "--out", closed, *common, "--eval-rows=0", "--replay=0.4")

    rows = read(data / "xquad/questions.jsonl")
    known, others = (sample([r for r in rows if bool(r["answer"]) is has], scale.questions, 0) for has in (True, False))
    table = [["Model", f"Right, of {len(known)}", "At any length", "Wrongly declined", f"Declined, of {len(others)}"]]
    for name, each, flags in (
        ("Tuned, with passages", out, ["--documents", handbook]),
        ("Untuned, with passages", model, ["--documents", handbook]),
        ("Tuned on the same rows, with no passages", closed, []),
    ):
        answers = _answers(each, [row["question"] for row in known + others], scratch, *flags)
        write(
            scratch / f"{Path(each).name}.answers.jsonl",
            (r | {"given": a} for r, a in zip(known + others, answers, strict=True)),
        )
        holds = [contains(answer, row["answer"]) for row, answer in zip(known, answers, strict=False)]
        right = [hit and len(answer.split()) <= MAX_WORDS for hit, answer in zip(holds, answers, strict=False)]
        declined = [declines(answer, DECLINE) for answer in answers]
        shares = right, holds, declined[: len(known)], declined[len(known) :]
        table.append([name, *(f"{statistics.mean(share):.1%}" for share in shares)])
    print_table(f"XQuAD: the whole command took {minutes:.1f} minutes", table)


def clinc(data: Path, model: str, scratch: Path, scale: Scale = FULL) -> None:
    """No row is held out, on either side, since there are so few."""
    by_label = defaultdict(list)
    for row in read(data / "clinc/train.jsonl"):
        by_label[row["label"]].append(row)
    few = write(scratch / "few.jsonl", [row for own in by_label.values() for row in sample(own, EXAMPLES, 0)])
    more, writing = scratch / "more.jsonl", _flags(teacher=scale.teacher, max_rows=scale.rows)
    generating = _minutes("generate", few, "--out", more, "--overwrite", *writing)
    test, table = (
        sample(read(data / "clinc/test.jsonl"), scale.questions, 0),
        [["Tuned on", "Rows", "Right", "Minutes"]],
    )
    for name, file, minutes in ("The examples", few, 0), ("Those and their new wordings", more, generating):
        out = scratch / f"clinc-{file.stem}"
        minutes += _minutes(
            "sft", file, "--out", out, "--overwrite", *_flags(model=model, steps=scale.steps, eval_rows=0)
        )
        answers = _answers(out, [row["text"] for row in test], scratch)
        right = statistics.mean(answer == row["label"] for answer, row in zip(answers, test, strict=True))
        table.append([name, str(len(read(file))), f"{right:.1%} of {len(test)}", f"{minutes:.1f}"])
    print_table(f"CLINC150, from {EXAMPLES} rows for each intent", table)


PARTS = {part.__name__: part for part in (retrieval, xquad, clinc)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--keep", type=Path, help="a folder for the rows, the tuned models and their answers")
    parser.add_argument("--teacher", default=FULL.teacher)
    parser.add_argument("--rows", type=int, help="the most rows to ask the teacher for")
    parser.add_argument("--steps", type=int, help="of each training run")
    parser.add_argument("--questions", type=int, help="how many of each kind to test on")
    parser.add_argument("--pages", type=int, default=FULL.pages, help="of the large index")
    given = vars(parser.parse_args())
    data, only, model, keep = map(given.pop, ["data", "only", "model", "keep"])
    with tempfile.TemporaryDirectory() as folder:
        (scratch := keep or Path(folder)).mkdir(exist_ok=True)
        for name in only:
            PARTS[name](data, model, scratch, Scale(**given))


if __name__ == "__main__":
    main()
