"""A tokenizer as GGUF metadata. llama.cpp has its own code to split text, so the rule must be one that it knows."""

import json
import re
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from tutelage.errors import UserError
from tutelage.text.chat import ChatEncoder
from tutelage.text.template import TunedTemplate
from tutelage.text.tokenizer import is_spacing

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letter: str = r"\p{L}", letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, ending: str = "") -> str:
    word = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s" + ending
    return "|".join([word % ("*", "+"), word % ("+", "*"), digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# DeepSeek-V3 splits off numbers, then Chinese and Japanese, then words.
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_RULES: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_words(r"\p{N}"), "bytes"): "qwen2",
    (_words(r"\p{N}", r"[\p{L}\p{M}]", r"\p{L}\p{M}"), "bytes"): "qwen35",
    (_words(r"\p{N}{1,3}"), "bytes"): "llama-bpe",
    (_cased(r"\p{N}"), "bytes"): "tekken",
    (_cased(r"\p{N}{1,3}", _ENDINGS + "?"), "bytes"): "gpt-4o",
    (*_DEEPSEEK_V3, "bytes"): "deepseek-v3",
}


def add_vocabulary(writer: GGUFWriter, encoder: ChatEncoder, size: int, by_merges: str | None = None) -> None:
    """`size` is the model's, which may have more rows than there are tokens. `by_merges` is `GgufSpec.tokenizer`."""
    tokenizer = encoder.tokenizer
    definition = json.loads(tokenizer.definition().to_str())
    model, spellings = definition["model"], [tokenizer.spelling(token) for token in range(size)]
    if model["type"] != "BPE" or not (tokenizer.byte_level or model["byte_fallback"]):
        raise UserError(f"GGUF cannot express this {model['type']} tokenizer, which does not cover every byte.")

    # llama.cpp does not print a control token, and its parsers of reasoning and tool calls need to see these.
    shown = {*map(tokenizer.spelling, encoder.thought_tokens or ())}
    shown |= encoder.call_markers if encoder.call_format.syntax == "quoted" else set()

    def kind(spelling: str) -> TokenType:
        if spelling in tokenizer.added and not (is_spacing(spelling) and "▁" in spelling):
            hidden = spelling in tokenizer.special and spelling not in shown
            return TokenType.CONTROL if hidden else TokenType.USER_DEFINED
        if not tokenizer.byte_level and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return TokenType.BYTE
        return TokenType.NORMAL if spelling else TokenType.UNUSED

    writer.add_token_list([spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)])
    writer.add_token_types(list(map(kind, spellings)))
    if tokenizer.byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_rule(definition))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    elif by_merges:
        writer.add_tokenizer_model(by_merges)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_add_space_prefix(False)
    else:  # SentencePiece makes the piece with the best score first, as BPE makes the earliest merge
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(spelling, len(model["merges"]))) for spelling in spellings])
        writer.add_add_space_prefix(tokenizer.adds_space)
    _add_roles(writer, encoder)
    _name_for_stripping(writer, definition, spellings)


def _name_for_stripping(writer: GGUFWriter, definition: dict[str, Any], spellings: list[str]) -> None:
    """Phi-3's markers swallow the space after them, which llama.cpp does if and only if the model's name says Phi-3."""
    if name := writer.kv_data[0].get(Keys.General.NAME):
        strips = any(token["rstrip"] for token in definition["added_tokens"])
        like_phi3 = strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(spellings)  # or it would fail to load
        name.value = re.sub("(?i)(phi)-?3", r"\1 3", name.value) + " (phi3)" * like_phi3


def _add_roles(writer: GGUFWriter, encoder: ChatEncoder) -> None:
    tokenizer = encoder.tokenizer
    end = encoder.end_of_text
    start = tokenizer.added.get(tokenizer.settings.get("bos_token", ""), end)
    writer.add_bos_token_id(start)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(bool(encoder.raw("a")[0]))
    writer.add_add_eos_token(False)
    # The file has room for two more stops. The latest token comes first, since a turn's end is added last.
    others = sorted(encoder.stop_ids - {end}, reverse=True)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if encoder.template:  # llama.cpp's server always gives `enable_thinking` a value, which a mere default yields to
        writer.add_chat_template(TunedTemplate.of(encoder.template).source(firm=True))


def _rule(definition: dict[str, Any]) -> str:
    def step(part: dict[str, Any]) -> str:
        match part:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if part["use_regex"] else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(pattern)}}:
                return pattern.replace("\r", r"\r").replace("\n", r"\n")  # DeepSeek's has the characters themselves
            case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": str(pattern)}}:
                return pattern  # the same, since each of these patterns leaves nothing unmatched
        return ""

    splitter, normalizer = definition["pre_tokenizer"] or {}, definition["normalizer"] or {}
    rule = _RULES.get(tuple(map(step, splitter.get("pretokenizers", [splitter]))))
    # NFC changes only text that was typed with separate accents.
    if not rule or (normalizer and normalizer["type"] != "NFC" and normalizer.get("normalizers") != []):
        raise UserError("GGUF cannot express how this tokenizer splits text: llama.cpp would give other tokens.")
    # The two split alike, but llama-bpe takes a word that is a token as that token, whatever the merges would make.
    return "dbrx" if rule == "llama-bpe" and not definition["model"]["ignore_merges"] else rule
