"""Rewrites a conversation into an order of roles that a chat template accepts, keeping every message's text.

Many templates refuse, or silently drop, a message that comes where they do not expect it. No rewrite looks past the
next assistant turn, so a turn has the same prompt in training, where later turns follow, as in serving.
"""

from collections.abc import Callable
from itertools import takewhile

from tutelage.text.messages import Message
from tutelage.text.tools import result_as_text, with_user_turn

# Whether the template shows all of a conversation, given as its kinds of message, such as "user call tool".
Accepts = Callable[[str], bool]

# To probe whether one kind of message may follow another, the pair is put inside an otherwise regular conversation.
_UP_TO = {"": "", "user": "user", "assistant": "user assistant", "call": "user call", "tool": "user call tool"}
_AFTER = {"": "user", "user": "", "assistant": "user", "call": "tool assistant user", "tool": "assistant user"}


def fit_roles(messages: list[Message], accepts: Accepts, blank: str) -> list[Message]:
    """`blank` is the content of any turn that has to be inserted to make user and assistant alternate."""
    fitted: list[Message] = []
    last = ""  # the kind of the last message that is not a system message

    def fits(kind: str) -> bool:
        system = "system" if fitted and fitted[-1]["role"] == "system" else ""
        return accepts(f"{_UP_TO[last]} {system} {kind} {_AFTER[last if kind == 'system' else kind]}")

    messages = merge_system_prompts(messages, accepts)
    messages = messages if accepts("system") else with_user_turn(messages, blank)
    for message in messages:
        kind = "call" if "tool_calls" in message else message["role"]
        if kind == "system" and fits(kind) and (not last or accepts("system user assistant system user")):
            fitted.append(message)
            continue
        if kind == "system" or (kind == "tool" and not fits(kind)):
            content = result_as_text(message["content"]) if kind == "tool" else message["content"]
            kind, message = "user", {"role": "user", "content": content}
        if not fits(kind):
            if kind == "user" and fitted and fitted[-1]["role"] == "user":
                message = _joined([fitted.pop(), message])
            else:
                fitted.append({"role": "assistant" if kind == "user" else "user", "content": blank, "weight": 0})
        fitted.append(message)
        last = kind
    return fitted


def merge_system_prompts(messages: list[Message], accepts: Accepts) -> list[Message]:
    """Joins the system messages that open a conversation, if the template takes only one."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2 or accepts("system system user"):
        return messages
    return [_joined(leading), *messages[len(leading) :]]


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}
