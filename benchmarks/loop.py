"""The whole feedback loop: serve, rate by a fixed rule, `improve --promote`, and ask the same server new questions."""

import random
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import public_data
from common import TUTELAGE, run, server

RATED, UNSEEN, MAX_TOKENS = 200, 200, 64


def is_brief(choice) -> bool:
    return choice.finish_reason == "stop" and len(choice.message.content.split()) <= 40


def opens_with_the(choice) -> bool:
    """A rule that has nothing to do with length."""
    return bool(re.match(r"The\b", choice.message.content))


RULES: dict[str, Callable] = {"brief": is_brief, "opening": opens_with_the, "random": is_brief}


def loop(data: Path, model: str, scratch: Path, name: str) -> None:
    """Under the name `random`, a coin does the rating."""
    rule, coin, workspace = RULES[name], random.Random(0), scratch / f"loop-{name}"
    questions = list(dict.fromkeys(row["prompt"] for row in public_data.dolly_questions(data)))
    questions = random.Random(0).sample(questions, RATED + UNSEEN)
    with server(model, "int8", "--workspace", workspace) as port, ThreadPoolExecutor(16) as pool:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)

        def ask(question: str):
            """Sampled both before and after, though an improved model is greedy by default."""
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model="", messages=messages, max_tokens=MAX_TOKENS, temperature=1, seed=questions.index(question)
            )

        def following() -> str:
            answers = list(pool.map(ask, questions[RATED:]))
            share = statistics.mean(rule(answer.choices[0]) for answer in answers)
            shown = "".join(f"\n- {answer.choices[0].message.content!r}" for answer in answers[:3])
            return f"{answers[0].model} follows the rule on {share:.1%} of {UNSEEN} new questions.{shown}"

        before = following()
        for answer in pool.map(ask, questions[:RATED]):
            good = coin.random() < 0.5 if name == "random" else rule(answer.choices[0])
            client.post(
                "/feedback", body={"completion_id": answer.id, "rating": "up" if good else "down"}, cast_to=object
            )
        began = time.perf_counter()
        said = run([*TUTELAGE, "improve", model, "--workspace", workspace, "--out", f"{workspace}-model", "--promote"])
        seconds = time.perf_counter() - began
        print(
            f"\n## The loop: {name}\n\n{before}\n\n{said.output}That took {seconds:.0f} s.\n\n{following()}", flush=True
        )
