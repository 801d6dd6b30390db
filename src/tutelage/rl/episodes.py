"""An episode as rewards, judges and reports see it: the model's turns, its calls and their results."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tutelage.text.messages import Message, to_json

Ending = Literal["stop", "length", "turns"]  # it answered, ran out of tokens, or was still calling in its last turn


class Call(NamedTuple):
    name: str  # empty if the call could not be read
    arguments: dict[str, Any]
    result: str | None = None  # None if it was not run
    failed: bool = False


@dataclass
class Episode:
    """`messages` is the whole conversation in OpenAI's shape, with each call's arguments as an object.

    A single answer is an episode of one turn.
    """

    messages: list[Message]
    start: int  # how many of the messages are the prompt
    answer: str = ""  # the last turn's text, without its thought
    calls: list[Call] = field(default_factory=list)
    ending: Ending = "length"
    state: Any = None  # this episode's instance of the user's class

    @property
    def finished(self) -> bool:
        return self.ending == "stop"

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages[self.start :])

    @property
    def thought(self) -> str:
        """The last turn's."""
        return self.messages[-1].get("reasoning_content", "")

    @property
    def transcript(self) -> str:
        """All that follows the prompt, for people to read. With no calls, that is the answer."""
        if not self.calls:
            return self.answer
        return "\n".join(line for message in self.messages[self.start :] for line in lines_of(message))

    def copy(self) -> "Episode":
        """For the user's code, which may change it. The state is shared, since not every object can be copied."""
        return replace(self, messages=deepcopy(self.messages), calls=deepcopy(self.calls))


def lines_of(message: Message) -> list[str]:
    """A turn's words and calls, or a tool's result."""
    if message["role"] == "tool":
        return [f"<- {message['content']}"]
    calls = (call["function"] for call in message.get("tool_calls", ()))
    words = [message["content"].strip()] * bool(message["content"].strip())
    return words + [f"-> {call['name']}({to_json(call['arguments'])})" for call in calls]
