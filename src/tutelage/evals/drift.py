"""Forgetting, measured as how far a model has moved from another on prompts that have nothing to do with its task.

Over answers sampled from the old model, the mean of log p_old - log p_new is the KL divergence between the two.
"""

from importlib.resources import files

from tutelage.batch import Example
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.evals.intervals import Estimate, ratio
from tutelage.text.messages import Message

ANSWER_TOKENS = 40


Chats = list[list[Message]]


def kl(old: list[list[float]], new: list[list[float]]) -> Estimate | None:
    """KL(old || new) in nats per token, from both models' `score_chats`. A sample's mean can fall below 0."""
    if not (pairs := [pair for pair in zip(old, new, strict=True) if all(pair)]):
        return None
    found = ratio([sum(before) - sum(after) for before, after in pairs], [len(before) for before, _ in pairs])
    return found.map(lambda value: max(0.0, value))


def sample_chats(llm: LLM) -> Chats:
    """The general prompts, each with the start of an answer by this model. Thinking is off, to leave room."""
    prompts = (files("tutelage") / "bundled/general_prompts.txt").read_text("utf-8").splitlines()
    chats, replies = [], []
    for number, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": prompt}]
        tokens = llm.encoder.with_thinking(False).prompt(chat)
        if len(tokens) + ANSWER_TOKENS <= llm.engine.max_seq_len:
            chats.append(chat)
            replies.append(llm.reply(tokens, Sampler(SamplingParams(seed=0), number), ANSWER_TOKENS))
    answers = llm.answers(replies)
    return [[*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(chats, answers, strict=True)]


def score_chats(llm: LLM, chats: Chats) -> list[list[float]]:
    """The log-probabilities of each answer's text. The end token is left out, since most answers were cut short."""
    examples = [llm.encoder.with_thinking(False).example(chat) for chat in chats]
    return llm.engine.score([Example(e.tokens, e.targets[:-1]).cut(llm.engine.max_seq_len) for e in examples])
