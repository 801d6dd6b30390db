"""What the stages learn from feedback, with their default settings. Each prints its verdict and some answers."""

import re
import statistics
from pathlib import Path

import public_data
from public_data import write

import tutelage
from tutelage.methods.job import Result
from tutelage.train.run import read_metrics

GPT2, JUDGE = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
COMMON = {"about", "does", "from", "give", "have", "some", "that", "there", "these", "they", "this", "what", "when"}
COMMON |= {"where", "which", "with", "your"}


def _show(title: str, result: Result) -> None:
    metrics = read_metrics(result.out)
    print(f"\n## {title}\n\n{result.verdict}\n\n{len(metrics)} steps in {metrics[-1]['seconds']:.0f} s.", flush=True)
    if kls := [line["kl"] for line in metrics if "kl" in line]:
        rewards = [f"{line['eval_reward']:.2f}" for line in metrics if "eval_reward" in line]
        print(
            f"KL of the last 5 steps: {statistics.mean(kls[-5:]):.1f} nats an answer. Held out: {', '.join(rewards)}."
        )
    for sample in result.verdict.samples:
        print(f"- {sample.prompt!r}: {sample.answer!r}")


def sentiment(data: Path, scratch: Path) -> None:
    """PPO teaches GPT-2 to go on cheerfully. The judge reads only the continuation, and no stage has seen the judge."""
    from transformers import pipeline

    unseen = public_data.review_openings(data / "imdb/test.tsv")
    pairs = write(scratch / "reviews.jsonl", public_data.review_pairs(data / "imdb/train.tsv"))
    openings = [{"prompt": text} for text in public_data.review_openings(data / "imdb/train.tsv") if text not in unseen]
    scorer = tutelage.reward(pairs, model=GPT2, out=scratch / "sentiment-reward", resume=True)
    _show("A reward model on IMDB", scorer)
    prompts = write(scratch / "openings.jsonl", openings)
    tuned = tutelage.ppo(prompts, model=GPT2, reward=scorer.out, out=scratch / "sentiment-ppo", resume=True)
    _show("PPO on review openings", tuned)

    judge = pipeline("text-classification", JUDGE)
    for name in GPT2, tuned.out:
        model = tutelage.load(name)
        texts = [model.complete(opening, max_tokens=32, seed=seed) for seed, opening in enumerate(unseen)]
        positive = statistics.mean(label["label"] == "POSITIVE" for label in judge(texts, batch_size=16))
        print(f"{model.name}: {positive:.1%} of {len(texts)} continuations are positive.", flush=True)


def one_sentence(completion: str, row: dict) -> bool:
    """One complete sentence of 8 to 20 words, which uses an uncommon word of the question."""
    answer, asked = (set(re.findall(r"[a-z]{4,}", text.lower())) for text in (completion, row["prompt"]))
    complete = re.fullmatch(r"[A-Z][^.!?\n]*[.!]", completion.strip())
    return bool(complete and 8 <= len(completion.split()) <= 20 and (answer & asked) - COMMON)


def rule(data: Path, model: str, scratch: Path, rollouts: str) -> None:
    prompts, out = write(scratch / "questions.jsonl", public_data.dolly_questions(data)), scratch / f"rule-{rollouts}"
    result = tutelage.grpo(prompts, model=model, reward=one_sentence, rollouts=rollouts, out=out, resume=True)
    _show(f"GRPO on a rule, with {rollouts} rollouts", result)


def people(data: Path, model: str, scratch: Path) -> None:
    """A reward model on people's preferences between answers to questions. Held-out questions are never trained on."""
    pairs, out = write(scratch / "qa.jsonl", public_data.qa_pairs(data)), scratch / "qa-reward"
    result = tutelage.reward(pairs, model=model, max_rows=600, epochs=1, eval_rows=300, out=out, resume=True)
    _show("A reward model on qa_feedback", result)


def offline(data: Path, model: str, scratch: Path, stage: str) -> None:
    """DPO or KTO, towards reviews that are positive. Prompts are numbered, so that rows can be held out."""
    rows = []
    for number, pair in enumerate(public_data.review_pairs(data / "imdb/train.tsv")[::2]):
        prompt = {"prompt": f"Begin film review {number + 1}."}
        thumb = {"completion": pair["chosen" if number % 2 else "rejected"], "label": bool(number % 2)}
        rows.append(prompt | (pair if stage == "dpo" else thumb))
    path, out = write(scratch / f"{stage}.jsonl", rows), scratch / f"reviews-{stage}"
    result = getattr(tutelage, stage)(path, model=model, max_rows=400, epochs=1, eval_rows=150, out=out, resume=True)
    _show(f"{stage.upper()} on IMDB", result)
