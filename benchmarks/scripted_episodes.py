"""Episodes that both sides of a timed GRPO step are made to write, so that they have the same tools and tokens.

Each side computes and samples every token as usual, and the script then takes the sampled token's place. An episode is
two calls and an answer. Each turn opens with random words, so that episodes share nothing but their prompt.
"""

import json
import random
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from common import GROUP
from transformers import AutoTokenizer

PROMPTS, LEAD_WORDS, ANSWER_WORDS = 2, 4, 16
EPISODES, TURN_TOKENS = PROMPTS * GROUP, 64
_WORDS = "the one that is for and with this from now then here will your our has was can"


def find_order(order: int):
    """Look up an order.

    Args:
        order: Its number.
    """
    return json.dumps({"parcel": f"K{order % 1000}"})


def track_parcel(parcel: str):
    """Find the city that a parcel is in.

    Args:
        parcel: Its code.
    """
    return json.dumps({"city": "Oslo"})


TOOLS = [find_order, track_parcel]


def question(episode: int) -> list[dict]:
    return [{"role": "user", "content": f"Which city is order {4321 + episode // GROUP} in?"}]


def conversation(episode: int) -> list[dict]:
    generator, messages = random.Random(episode), question(episode)

    def words(number: int) -> str:
        return " ".join(generator.choices(_WORDS.split(), k=number))

    for tool, arguments in (find_order, {"order": 4321 + episode}), (track_parcel, {"parcel": f"K{321 + episode}"}):
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": arguments}}
        messages.append({"role": "assistant", "content": words(LEAD_WORDS), "tool_calls": [call]})
        messages.append({"role": "tool", "content": tool(**arguments)})
    return [*messages, {"role": "assistant", "content": words(ANSWER_WORDS)}]


class Script:
    """`turns[episode]` has the ids of each of the model's turns, and `whole[episode]` those of the whole episode."""

    def __init__(self, model: str | Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(model)

        def ids(messages: list[dict], *, ask: bool) -> list[int]:
            text = tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=ask)
            return tokenizer(text if ask else text.rstrip(), add_special_tokens=False)["input_ids"]

        chats = list(map(conversation, range(EPISODES)))
        self.turns = [
            [ids(own[: at + 1], ask=False)[len(ids(own[:at], ask=True)) :] for at in (1, 3, 5)] for own in chats
        ]
        self.whole = [ids(own, ask=False) for own in chats]

    def check(self, lengths: list[int], trained: list[int]) -> None:
        """That a side's episodes have the script's numbers of tokens, in all and trained."""
        expected = sorted(map(len, self.whole)), sorted(sum(map(len, turns)) for turns in self.turns)
        assert (sorted(lengths), sorted(trained)) == expected, (lengths, trained, expected)


def for_tutelage(model: str, stack: ExitStack) -> dict:
    """The options of `grpo`. The script holds until `stack` is closed."""
    from unittest.mock import patch

    from tutelage.engine.sampling import Sampler, log_probabilities
    from tutelage.rl.policy import Policy

    script, answer = Script(model), Policy.answer

    class Scripted(Sampler):
        def __init__(self, sampling: object, stream: int) -> None:
            super().__init__(sampling, stream)
            self._tokens = (token for turn in script.turns[stream] for token in turn)

        def __call__(self, logits: object) -> int:
            super().__call__(logits)
            self.logprobs[-1], _ = log_probabilities(logits, token := next(self._tokens), 0)
            return token

    def checked(*arguments: object, **keywords: object) -> list:
        rollouts = answer(*arguments, **keywords)
        examples = [rollout.example for rollout in rollouts]
        script.check([len(each.tokens) for each in examples], [len(each.targets) for each in examples])
        return rollouts

    stack.enter_context(patch("tutelage.rl.rollouts.Sampler", Scripted))
    stack.enter_context(patch.object(Policy, "answer", checked))
    return {"tools": TOOLS, "max_tokens": TURN_TOKENS}


def for_trl(trainer: object, model: str) -> None:
    """Hold a `GRPOTrainer` to the script. It generates each turn of all the episodes in one call."""
    import torch

    script, turns = Script(model), count()
    generate, complete = trainer.model.generate, trainer._generate

    def scripted(input_ids: torch.Tensor, **keywords: object) -> torch.Tensor:
        turn = next(turns) % 3

        def force(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            at = so_far.shape[1] - input_ids.shape[1]
            tokens = [own[turn][min(at, len(own[turn]) - 1)] for own in script.turns]
            return logits.scatter(1, torch.tensor(tokens)[:, None], 1e4)

        return generate(input_ids=input_ids, logits_processor=[force], **keywords)

    def checked(prompts: list) -> tuple:
        prompt_ids, completion_ids, is_trained, *_ = result = complete(prompts)
        script.check([len(a + b) for a, b in zip(prompt_ids, completion_ids, strict=True)], list(map(sum, is_trained)))
        return result

    trainer.model.generate, trainer._generate = scripted, checked
