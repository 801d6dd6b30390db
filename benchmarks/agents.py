"""Agents: what GRPO learns with tools and with a judge, and its step beside TRL's. It needs no data sets.

python benchmarks/agents.py learn step judge --keep runs/agents
"""

import argparse
import csv
import random
import re
import statistics
import tempfile
import time
import tomllib
from importlib.resources import files
from pathlib import Path

import torch
import training
from common import GROUP, THREADS, Comparison, print_table, spread
from public_data import write

import tutelage
from tutelage.formats.hub import locate
from tutelage.train.run import read_metrics

EXAMPLE = Path(__file__).parents[1] / "examples/parcels"
SMALL, JUDGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RUBRIC, JUDGED_STEPS, HELD_OUT = "The answer apologizes.", 16, 100


def learn(scratch: Path, model: str | None = None, steps: int | None = None, rows: int = HELD_OUT) -> None:
    """The example's recipe, and then its test orders, which neither train the model nor choose its best step."""
    recipe = tomllib.loads((EXAMPLE / "agent.toml").read_text("utf-8"))
    sft, grpo = (recipe[name] | {"data": EXAMPLE / recipe[name]["data"], "resume": True} for name in ("sft", "grpo"))
    grpo |= {name: str(EXAMPLE / grpo[name]) for name in ("tools", "reward")}
    grpo |= {"steps": steps or grpo["steps"], "eval_rows": min(rows, grpo["eval_rows"])}
    began = time.perf_counter()
    formed = tutelage.sft(model=model or recipe["model"], out=scratch / "parcels-sft", **sft).out
    between = time.perf_counter()
    tuned = tutelage.grpo(model=formed, out=scratch / "parcels-grpo", **grpo).out
    minutes = (between - began) / 60, (time.perf_counter() - between) / 60

    table = [["Episodes", "After sft", "After grpo", "Change", "95% interval"]]
    playing = {name: grpo[name] for name in ("tools", "reward", "max_turns", "max_tokens")}
    for name, temperature in ("Sampled", 1.0), ("Greedy", 0):
        options = {"against": str(formed), "temperature": temperature, "max_rows": rows} | playing
        after, before, change = (report := tutelage.evaluate(tuned, EXAMPLE / "test.jsonl", **options)).reward
        table.append([f"{name}, {report.rows}", f"{before.value:.0%}", f"{after.value:.0%}", *change.cells("+.0%")])
    print_table("Held-out orders that are found", table)
    rewards = " ".join(f"{line['reward']:.2f}" for line in read_metrics(tuned))
    print("\nsft took {:.1f} minutes, and grpo {:.1f} with its verdict.".format(*minutes), f"Each step: {rewards}")
    for sample in report.samples[:2]:
        print(f"\n{sample.prompt}\nBefore:\n{sample.against}\nAfter:\n{sample.answer}", flush=True)


def step(
    scratch: Path, model: str | None = None, precision: str = "auto", steps: int | None = None
) -> list[Comparison]:
    """TRL refuses tools under SmolLM2's template. So both sides get Qwen2.5's, which has the same markers."""
    import scripted_episodes
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = locate(model or SMALL)
    tokenizer, folder = AutoTokenizer.from_pretrained(source.name), scratch / source.short_name
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text("utf-8")
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(source.name).save_pretrained(folder)
    questions = map(scripted_episodes.question, range(0, scripted_episodes.EPISODES, GROUP))
    rows = write(scratch / "orders.jsonl", ({"messages": messages} for messages in questions))
    work = f"GRPO with tools, {scripted_episodes.PROMPTS} prompts x {GROUP} episodes of 3 turns"
    fixed = {"scripted_tools": True} | ({"rl_steps": steps} if steps else {})
    return training.grpo_step(work, rows, str(folder), precision, fixed)


def apologizes(completion: str, row: dict) -> bool:
    """The script's reading of the rubric. Training never sees it."""
    return bool(re.search(r"sorry|apolog", completion, re.IGNORECASE))


def judge(
    scratch: Path, model: str | None = None, steps: int | None = None, rows: int = HELD_OUT, judge_model: str = JUDGE
) -> None:
    """The judge is the only reward. The script then counts, on questions that training never met."""
    with (files("tutelage") / "bundled/support_desk.csv").open(encoding="utf-8") as file:
        questions = sorted({row["question"] for row in csv.DictReader(file)})
    random.Random(0).shuffle(questions)
    prompts = [{"prompt": question} for question in questions]
    test, train = write(scratch / "desk-test.jsonl", prompts[:rows]), write(scratch / "desk.jsonl", prompts[HELD_OUT:])
    model, short = model or SMALL, {"max_tokens": 24}  # so that the judge has little to read
    options = {"steps": steps or JUDGED_STEPS, "eval_rows": 0, "unfinished_penalty": 0, "resume": True} | short
    out = tutelage.grpo(train, model=model, reward=judge_model, rubric=RUBRIC, out=scratch / "judged", **options).out
    report, metrics = tutelage.evaluate(out, test, against=model, reward=apologizes, **short), read_metrics(out)
    after, before, change = report.reward
    cells = [str(report.rows), f"{before.value:.0%}", f"{after.value:.0%}", *change.cells("+.0%")]
    print_table(f"By the script: {RUBRIC}", [["Questions", "Before", "After", "Change", "95% interval"], cells])
    tokens, failed = sum(line["judge_tokens"] for line in metrics), statistics.mean(m["unjudged"] for m in metrics)
    print(f"\n{len(metrics)} steps in {metrics[-1]['seconds']:.0f} s; {tokens:,} judge's tokens; {failed:.0%} failed.")
    for sample in report.samples[:4]:
        print(f"- {sample.prompt!r}: {sample.against!r} became {sample.answer!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["learn", "step", "judge"])
    parser.add_argument("--model", help="the model to train; default: SmolLM2's 360M to learn, and otherwise its 135M")
    parser.add_argument("--judge", default=JUDGE)
    parser.add_argument("--steps", type=int, help="of GRPO, for a smaller run; at least 2")
    parser.add_argument("--rows", type=int, default=HELD_OUT, help=f"held-out rows, at most {HELD_OUT}")
    parser.add_argument("--keep", type=Path, help="a folder for the tuned models; a later run resumes them")
    given = parser.parse_args()
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder:
        (scratch := given.keep or Path(folder)).mkdir(parents=True, exist_ok=True)
        if "step" in given.parts:
            found = step(scratch, given.model, steps=given.steps)
            table = [[row.unit, spread(row.ours), spread(row.theirs), f"{row.ratio:.2f}"] for row in found]
            print_table(f"{found[0].work}: {found[0].model}", [["", "Tutelage", "TRL", "Ratio"], *table])
        if "learn" in given.parts:
            learn(scratch, given.model, given.steps, min(given.rows, HELD_OUT))
        if "judge" in given.parts:
            judge(scratch, given.model, given.steps, min(given.rows, HELD_OUT), given.judge)


if __name__ == "__main__":
    main()
