"""Forgetting, measured as how far a model has moved from another on prompts that have nothing to do with its task.

Over answers sampled from the old model, the mean of log p_old - log p_new is the KL divergence between the two.
"""

from dataclasses import astuple, dataclass
from importlib.resources import files

from tutelage.batch import Example
from tutelage.engine.assistant import Assistant
from tutelage.engine.sampling import Sampler, Sampling
from tutelage.evals.intervals import Estimate, ratio
from tutelage.text.messages import Message

ANSWER_TOKENS = 40


@dataclass(frozen=True)
class GeneralChats:
    """The old model's answers, with one model's log-probabilities of them."""

    chats: list[list[Message]]
    logprobs: list[list[float]]

    @classmethod
    def scored_by(cls, assistant: Assistant, old: "GeneralChats | None") -> "GeneralChats":
        """With no `old` chats, this model is the old one, and writes them."""
        chats = old.chats if old else _sample(assistant)
        return cls(chats, _score(assistant, chats))

    def drift_from(self, old: "GeneralChats") -> Estimate | None:
        pairs = [pair for pair in zip(old.logprobs, self.logprobs, strict=True) if all(pair)]
        if not pairs:
            return None
        found = ratio([sum(before) - sum(after) for before, after in pairs], [len(before) for before, _ in pairs])
        return Estimate(*(value and max(0.0, value) for value in astuple(found)))  # a sample's mean can fall below 0


NO_CHATS = GeneralChats([], [])  # for a model that is compared with no other


def _sample(assistant: Assistant) -> list[list[Message]]:
    """The general prompts, each with the start of an answer by this model. A thought would leave no room for one."""
    prompts = (files("tutelage") / "bundled/general_prompts.txt").read_text("utf-8").splitlines()
    chats, replies = [], []
    for number, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": prompt}]
        tokens = assistant.encoder.with_thinking(False).prompt(chat)
        if len(tokens) + ANSWER_TOKENS <= assistant.engine.context:
            chats.append(chat)
            replies.append(assistant.reply(tokens, Sampler(Sampling(seed=0), number), ANSWER_TOKENS))
    answers = assistant.answers(replies)
    return [[*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(chats, answers, strict=True)]


def _score(assistant: Assistant, chats: list[list[Message]]) -> list[list[float]]:
    """The log-probabilities of each answer's text. The end token is left out, since most answers were cut short."""
    examples = [assistant.encoder.with_thinking(False).example(chat) for chat in chats]
    return assistant.engine.score([Example(e.tokens, e.targets[:-1]).cut(assistant.engine.context) for e in examples])
