"""Distillation beside SFT with the same rows and settings, by KL from the teacher on rows that neither saw."""

import random
import time
from pathlib import Path

import public_data

import tutelage

TRAINED, UNSEEN = 160, 80
PAIRS = {
    "chat": ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "text": ("openai-community/gpt2", "distilbert/distilgpt2"),
}


def _rows(data: Path, kind: str) -> list[dict]:
    if kind == "chat":
        return [row for row in public_data.read(data / "dolly/dolly_4000.jsonl") if not row["context"]]
    paragraphs = (data / "wikitext2/wiki.test.raw").read_text("utf-8").splitlines()
    return [{"text": text.strip()} for text in paragraphs if len(text) > 300]


def compare(data: Path, scratch: Path, kind: str) -> None:
    (teacher, student), rows = PAIRS[kind], random.Random(0).sample(_rows(data, kind), TRAINED + UNSEEN)
    train, unseen = (
        public_data.write(scratch / f"{kind}-{part}.jsonl", own)
        for part, own in (("train", rows[:TRAINED]), ("unseen", rows[TRAINED:]))
    )
    settings = {"model": student, "epochs": 2, "eval_rows": 0, "max_length": 256, "resume": True}
    began = time.perf_counter()
    distilled = tutelage.distill(train, teacher=teacher, out=scratch / f"{kind}-distilled", **settings).out
    middle = time.perf_counter()
    tuned = tutelage.sft(train, out=scratch / f"{kind}-tuned", replay=0, **settings).out
    print(
        f"\n## {teacher} into {student}\n\n"
        f"Distilling took {middle - began:.0f} s, and SFT {time.perf_counter() - middle:.0f} s."
    )
    for other in tuned, student:
        print(
            f"\n{tutelage.evaluate(distilled, unseen, against=str(other), teacher=teacher, max_length=256)}", flush=True
        )
