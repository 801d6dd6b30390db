"""Text that some model's chat template has already been applied to, and the end markers of older completion files."""

import re
from collections.abc import Sequence

from tutelage.errors import UserError
from tutelage.text.messages import Message, role_of

# What opens a turn in each family of templates. Group 1 names the speaker.
_TOKEN_OPENERS = [
    r"<\|im_start\|>(\w+)(?:<\|im_sep\|>|\s|$)",  # ChatML, Phi-4
    r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>",  # Llama 3 and 4
    r"<start_of_turn>(\w+)",  # Gemma
    r"<\|start_of_role\|>(\w+)<\|end_of_role\|>",  # Granite
    r"<\|START_OF_TURN_TOKEN\|><\|([A-Z]+)_TOKEN\|>",  # Command R
    r"<[|｜]((?i:system|user|prompter|assistant|observation))[|｜]>",  # Zephyr, Phi-3, Tülu, GLM, DeepSeek
    r"(\[INST\]\s*<<SYS>>|<</SYS>>|\[SYSTEM_PROMPT\]|\[/?INST\])",  # Llama 2, Mistral
]
_HUMAN_OPENER = r"(?:\A|(?<!\n)\n++)(Human|Assistant): ?"  # Anthropic's HH-RLHF
_WORD_OPENERS = [
    r"### ?(System|Human|User|Instruction|Assistant|Response):",  # Guanaco, Alpaca
    r"(?<![^\s>])(SYSTEM|USER|ASSISTANT):",  # Vicuna
    r"<(human|bot)>:",  # RedPajama
]
_SPEAKERS = {"[INST]": "user", "[/INST]": "assistant", "[INST]<<SYS>>": "system", "<</SYS>>": "user"}
_SPEAKERS |= {"[SYSTEM_PROMPT]": "system", "Instruction": "user", "Response": "assistant"}
_HINTS = ("<", "[INST]", "###", "Human:", "USER:")  # every transcript has one, and looking for them is fast
_PREAMBLE = re.compile(r"(?:Below is an instruction|A chat between a)[^\n]*")  # Alpaca's and Vicuna's fixed text

_BOS = r"<s>|<bos>|<BOS_TOKEN>|<\|(?:begin_of_text|startoftext|endoftext)\|>|<｜begin▁of▁sentence｜>|\[gMASK\]\s?<sop>"
_EOS = (
    r"</s>|<eos>|<EOS>|\[EOS\]|<EOS_TOKEN>|<end_of_turn>|<｜end▁of▁sentence｜>|\[/SYSTEM_PROMPT\]"
    r"|<\|(?i:end|endoftext|end_of_text|end_of_turn|end_of_turn_token|im_end|eot|eot_id|eom_id|eos|return)\|>"
)
_LEADING = re.compile(rf"(?:\s|{_BOS})*+")
_TRAILING = re.compile(rf"(?<!\s)(?:\s*+(?:{_EOS}|<s>|<pad>)){{1,8}}+\s*+\Z")
_SPECIAL = re.compile(
    r"<[|｜][^\s<>|｜]+[|｜]>|<\|\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]|</?tool_(?:call|response)>"
)
_LAST_TOKEN = re.compile(rf"{_TRAILING.pattern}|(?<!\s)\s*+<\|\w+\|>\s*+\Z")  # also tokens that are not in _EOS
# Stop sequences and separators that OpenAI's first fine-tuning guide had users append.
_STOP_WORD = re.compile(r"(?:(?<!THE)(?<!\s)\s++(?:END|STOP)|(?<![\s#])\s*+(?:#{3,}+|<END>|\[END\]))\s*+\Z")


def read_transcript(text: str, whole: bool = False) -> list[Message]:
    """The turns of a rendered conversation, or none if the text is not one. An empty last turn is only a cue.

    A prompt may quote a conversation in plain words such as USER:, so there they count only if it ends on a cue.
    `whole` says that the text is a whole row and no prompt.
    """
    if not any(hint in text for hint in _HINTS):
        return []
    text = _LEADING.sub("", text, count=1)
    for opener in [*_TOKEN_OPENERS, _HUMAN_OPENER, *_WORD_OPENERS]:
        before, *parts = re.split(opener, text)
        roles = [_SPEAKERS.get("".join(name.split())) or role_of(name) or name for name in parts[::2]]
        turns = [
            {"role": role, "content": _TRAILING.sub("", said).strip()}
            for role, said in zip(roles, parts[1::2], strict=True)
        ]
        if before.strip() and "<｜User｜>" in text and {"user", "assistant"} <= set(roles):
            turns.insert(0, {"role": "system", "content": before.strip()})  # DeepSeek does not mark it
        elif "user" not in roles or (before.strip() and not _PREAMBLE.fullmatch(before.strip())):
            continue
        cued = not turns[-1]["content"]
        if opener not in _TOKEN_OPENERS and (roles[0] == "assistant" or "assistant" not in roles):
            continue
        if opener in _WORD_OPENERS:
            if not (whole or cued):
                continue
            turns = [turn | {"content": re.sub(r"### Input:\s*", "", turn["content"]).strip()} for turn in turns]
        if left := [marker for turn in turns for marker in _SPECIAL.findall(turn["content"])]:
            raise UserError(f"the text went through a chat template whose {left[0]} is not understood. Give messages")
        return turns[:-1] if cued else turns
    return []


def unknown_marker(text: str) -> str | None:
    """A special token that suggests a chat template, in a text that `read_transcript` could not read."""
    markers = [marker for marker in special_tokens(text) if not re.fullmatch(f"{_BOS}|{_EOS}", marker)]
    opens = markers and _LEADING.sub("", text, count=1).startswith(markers[0])
    return markers[0] if opens or len(markers) > 1 else None


def special_tokens(text: str) -> list[str]:
    return _SPECIAL.findall(text) if "<" in text or "[" in text else []


def shared_ending(texts: Sequence[str], stop_words: bool) -> re.Pattern[str] | None:
    """An end marker that is a convention of the file: a special token in most texts, or a stop word in all."""
    if 2 * sum(bool(_ends_in_bracket(text) and _LAST_TOKEN.search(text[-100:])) for text in texts) > len(texts):
        return _LAST_TOKEN
    return _STOP_WORD if stop_words and texts and all(_STOP_WORD.search(text[-100:]) for text in texts) else None


def without_end_marker(text: str, shared: re.Pattern[str] | None = None) -> str:
    """Unless the file shares it, a marker stays where the text may be about it, as in "The token is <eos>"."""
    found = (shared or _ends_in_bracket(text)) and (shared or _TRAILING).search(text, max(0, len(text) - 200))
    if not found or not (kept := text[: found.start()]):
        return text
    is_html = "</s>" in found[0] and kept.count("<s>", 1) > kept.count("</s>")
    is_named = not shared and found[0][0] == " " and (kept[-1].isalnum() or kept[-1] == ":")
    return text if is_html or is_named else kept.removeprefix("<s>")


def _ends_in_bracket(text: str) -> bool:
    return text.rstrip().endswith((">", "]"))
