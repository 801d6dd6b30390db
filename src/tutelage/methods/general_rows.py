"""General conversations to train on beside a user's rows: the base model's own answers or a refusal, and small talk.

Training on a model's own answers holds it to what it knew (self-synthesized rehearsal; Huang et al., 2024).
"""

import random
import re
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files

from tutelage.data.rows import Row
from tutelage.engine.generate import generate
from tutelage.engine.llm import LLM
from tutelage.text.chat import ChatEncoder

ANSWER_TOKENS = 48  # an answer's start is what tells it from a stock reply, and each token is trained many times
NEAR_SHARE = 0.1  # of the general prompts: those most like the user's are left out, as they may be in scope
_PLEASANTRIES = {  # the replies are fixed, since a small model may answer "Thanks!" with an apology
    "You're welcome!": "Thanks!|thank you|great, thanks|Thank you, that helps.|Perfect, thank you very much.|thx|"
    "ok thanks|Thanks a lot.|cheers|Got it, thanks for your help!|much appreciated|thanks",
    "Hello! How can I help?": "Hi!|hello|Good morning|hey there|Hello, is anyone there?|hi",
    "Goodbye!": "Goodbye!|bye|That's all, bye.|see you|Have a nice day!",
}
SMALL_TALK = {said: reply for reply, wordings in _PLEASANTRIES.items() for said in wordings.split("|")}


def off_topic_prompts(rows: Sequence[Row], count: int, seed: int) -> list[str]:
    """Up to `count` model-written prompts on other subjects than the rows', typed as the rows' prompts are.

    Otherwise a model could tell the two apart by a capital letter or a question mark.
    """
    generator = random.Random(seed)
    prompts = (files("tutelage") / "bundled/replay_prompts.txt").read_text("utf-8").splitlines()
    asked = [turn["content"].strip() or "?" for row in rows for turn in row.messages if turn["role"] == "user"] or ["?"]
    in_rows, in_general = (Counter(word for text in texts for word in _words(text)) for texts in (asked, prompts))

    def nearness(prompt: str) -> float:
        """High if its rarest words are common in the rows."""
        return sum(min(in_rows[word], 5) / in_general[word] ** 2 for word in _words(prompt))

    def typed_like(prompt: str, example: str) -> str:
        prompt = prompt.lower() if example.islower() else prompt
        return prompt.rstrip(".?!") if example[-1].isalnum() else prompt

    far = sorted(prompts, key=nearness)[: round((1 - NEAR_SHARE) * len(prompts))]
    return [typed_like(prompt, generator.choice(asked)) for prompt in generator.sample(far, min(count, len(far)))]


def small_talk(rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    """Up to `count` thanks, greetings and goodbyes, but none of a kind to which the rows have their own answer."""
    asked = {frozenset(_words(turn["content"])) for row in rows for turn in row.messages if turn["role"] == "user"}
    taken = {reply for said, reply in SMALL_TALK.items() if frozenset(_words(said)) in asked}
    free = [exchange(said, reply) for said, reply in SMALL_TALK.items() if reply not in taken]
    return random.Random(seed).sample(free, min(count, len(free)))


def replayed(llm: LLM, encoder: ChatEncoder, prompts: Sequence[str]) -> list[Row]:
    """Each prompt with the start of the model's greedy answer. One that is cut off will teach no end token."""
    encoder = encoder.with_thinking(False)
    asked = [encoder.prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
    answers = zip(prompts, generate(llm.engine, encoder, asked, ANSWER_TOKENS), strict=True)
    return [exchange(prompt, own.text, own.finish == "stop") for prompt, own in answers if own.text.strip()]


def exchange(prompt: str, answer: str, finished: bool = True) -> Row:
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return Row("a general prompt", messages, None, None, {}, unfinished=frozenset([] if finished else [answer]))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
