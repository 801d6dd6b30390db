"""Forgetting, measured as how far a model has moved from another on prompts that have nothing to do with its task.

Over answers sampled from the old model, the mean of log p_old - log p_new is the KL divergence between the two.
"""

from tutelage.batch import Example
from tutelage.engine.generate import general_prompts, generate
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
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
    chats = [[{"role": "user", "content": question}] for question in general_prompts()]
    prompts = list(map(llm.encoder.with_thinking(False).prompt, chats))
    limits = [ANSWER_TOKENS if len(prompt) + ANSWER_TOKENS <= llm.engine.max_seq_len else 0 for prompt in prompts]
    answered = zip(chats, generate(llm.engine, llm.encoder, prompts, limits, SamplingParams(seed=0)), strict=True)
    return [[*chat, {"role": "assistant", "content": own.text}] for chat, own in answered if own.finish]


def score_chats(llm: LLM, chats: Chats) -> list[list[float]]:
    """The log-probabilities of each answer's text. The end token is left out, since most answers were cut short."""
    examples = [llm.encoder.with_thinking(False).example(chat) for chat in chats]
    return llm.engine.score([Example(e.tokens, e.targets[:-1]).cut(llm.engine.max_seq_len) for e in examples])
