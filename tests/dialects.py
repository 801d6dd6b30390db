"""Small tokenizers built as each family's is, with its markers and its real template.

TRL ships no template for Granite 3 or Ministral Reasoning, so those two are miniatures that behave alike.
"""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tiny import edit_json, make_model
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from tutelage.engine.sampling import Sampler
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source

TEXTS = [
    "Hello, it's  12345 o'clock!\n\n  Café naïve\tend. ",
    "猫坐在垫子上，2024年。",
    "🙂👍🏽 ok?!\n\n\n    a/b:\n/c",
    " WE'LL see camelCase's HTTPServer",
    "नमस्ते दुनिया สวัสดี",
]
_DESK = (files("tutelage") / "bundled/support_desk.csv").read_text("utf-8")[:20_000]

_SHORT = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREES = _SHORT + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_O200K = rf"{_LEAD}{_UPPER}*{_LOWER}+{_SHORT}?|{_LEAD}{_UPPER}+{_LOWER}*{_SHORT}?|\p{{N}}{{1,3}}{_SIGNS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}{_SIGNS}"
_DEEPSEEK = (  # its tokenizer.json has line breaks, and no escapes, in the last pattern
    "\\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_QWEN = transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
_QWEN35 = transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX

# No switch and no prompt for a turn. A thought is a part of the content, and the default system prompt asks for one.
MINISTRAL = """{{ bos_token }}
{%- if messages[0].role != 'system' %}[SYSTEM_PROMPT]Reason in [THINK]notes[/THINK] first.[/SYSTEM_PROMPT]{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
{%- elif m.role == 'user' %}
{%- if tools and loop.index < 3 %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif -%}
[INST]{{ m.content }}[/INST]
{%- else %}
{%- if not (m.content or m.tool_calls) %}{{ raise_exception('an empty turn') }}{% endif %}
{%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
{{- '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}
{%- endfor %}
{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}
{{- eos_token }}
{%- endif %}
{%- endfor %}"""
# Offers tools, and leaves calls to be written in the content.
_GRANITE3 = """{% if tools %}<|start_of_role|>system<|end_of_role|>{{ tools | tojson }}<|end_of_text|>
{% endif %}{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>
{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"""
GRANITE4 = "ibm-granite/granite-4.0-350m"


class Dialect(NamedTuple):
    template: str  # its text, its name in TRL, or a model on the Hub
    split: str | tuple[str, ...]  # a pattern, several in turn, or one of the ways that have none
    special: str  # the first is the end token
    added: str = ""
    bos: str | None = None


_IM = "<|im_end|> <|im_start|>", "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_GEMMA4 = (
    '<eos> <bos> <|turn> <turn|> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
    "<|tool_response> <tool_response|>"
)
_MISTRAL = "</s> <s> [THINK] [/THINK] [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] " + (
    "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
)
_ROLES = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"
_PHI = "<|endoftext|> <|end|> <|system|> <|user|> <|assistant|>"
_LIQUID = "<|im_end|> <|im_start|> <|startoftext|> <|tool_call_start|> <|tool_call_end|>"
_LIQUID_TOOLS = " <|tool_list_start|> <|tool_list_end|> <|tool_response_start|> <|tool_response_end|>"
DIALECTS = {
    "qwen3": Dialect("qwen3", _QWEN, *_IM),
    "qwen3-untokened": Dialect("qwen3", _QWEN, _IM[0]),  # its thoughts' markers are only text
    "qwen3-always": Dialect("qwen3_thinking_2507", _QWEN, *_IM),
    "qwen3.5": Dialect("qwen3_5_think", _QWEN35, *_IM),
    "smollm3": Dialect("smollm3", _THREES, *_IM),
    "gemma4": Dialect("gemma4_v5", "gemma", _GEMMA4, bos="<bos>"),
    "gemma4-first": Dialect("gemma4_v2", "gemma", _GEMMA4, bos="<bos>"),
    "gemma4-large": Dialect("gemma4_v10", "gemma", _GEMMA4, bos="<bos>"),
    "ministral": Dialect(MINISTRAL, _TEKKEN, _MISTRAL, bos="<s>"),
    "gemma3": Dialect("gemma3", "gemma", "<eos> <bos> <start_of_turn> <end_of_turn>", bos="<bos>"),
    "granite4": Dialect(GRANITE4, _THREES, _ROLES, "<tool_call> </tool_call>"),
    "granite3": Dialect(_GRANITE3, "digits", _ROLES + " <|tool_call|>"),
    "phi4": Dialect("phi4_mini", _O200K, _PHI, "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>"),
    "phi3": Dialect("phi3_5", "prefixed", _PHI + " <s> </s>"),
    "deepseek": Dialect("qwen2_5", _DEEPSEEK, _IM[0]),  # only its splitting is DeepSeek-V3's
    "lfm2": Dialect("lfm2_2_5_v4", _THREES, _LIQUID, bos="<|startoftext|>"),
    "lfm2-first": Dialect("lfm2", _THREES, _LIQUID + _LIQUID_TOOLS, bos="<|startoftext|>"),
}
THINKERS = list(DIALECTS)[:9]


def published(name):
    """A real template, by its name in TRL or its model's on the Hub."""
    path = (
        Path(hf_hub_download(name, "chat_template.jinja"))
        if "/" in name
        else files("trl") / f"chat_templates/{name}.jinja"
    )
    return path.read_text("utf-8")


def trained_turns(examples):
    """Each run of targets, with all that comes before it."""
    for example in examples:
        targets = set(example.targets)
        starts = [at for at in example.targets if at - 1 not in targets]
        ends = [at + 1 for at in example.targets if at + 1 not in targets]
        yield from (
            (example.tokens[:start], example.tokens[start:end]) for start, end in zip(starts, ends, strict=True)
        )


def _pieces(prefixed):
    """SentencePiece's kind of BPE, which falls back on bytes."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_DESK.splitlines(), tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    spellings = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"], "▁▁", "\n", "\n\n"]
    merges = [*map(tuple, learned["merges"]), ("▁", "▁"), ("\n", "\n")]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if not prefixed:
        backend.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    return backend


def _bytes(name, split):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name in ("smollm3", "ministral")))
    inverted = name in ("phi4", "granite4")
    first = [
        pre_tokenizers.Digits(individual_digits=True)
        if pattern == "digits"
        else pre_tokenizers.Split(Regex(pattern), "removed" if inverted else "isolated", inverted)
        for pattern in ([split] if isinstance(split, str) else split)
    ]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split == "digits")]
    )
    backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_DESK, *[*TEXTS, "a\n\n"] * 40], trainer)
    return backend


@cache
def tokenizer_of(name):
    template, split, special, added, bos = DIALECTS[name]
    backend = _pieces(split == "prefixed") if split in ("gemma", "prefixed") else _bytes(name, split)
    backend.add_special_tokens([AddedToken(token, rstrip=name.startswith("phi")) for token in special.split()])
    backend.add_tokens([AddedToken(token, normalized=False) for token in added.split()])
    if bos:
        ids = [(bos, backend.token_to_id(bos))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=ids)
    template = template if "{" in template else published(template)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special.split()[0], bos_token=bos, chat_template=template
    )


def encoder_of(name, folder):
    tokenizer_of(name).save_pretrained(folder)
    return load_encoder(Source(name, folder))


def model_of(name, folder):
    """A random Llama that speaks the dialect, and whose files name the end of its turn."""
    tokenizer = tokenizer_of(name)
    make_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=4096)
    edit_json(folder / "generation_config.json", eos_token_id=sorted(load_encoder(Source(name, folder)).stop_ids))
    return folder


def scripted(tokenizer, *texts):
    """A sampler that wants to write these texts, one for each answer in turn. A grammar may still refuse."""
    turns, spellings = iter(texts * 1000), [tokenizer.bytes_of(token) for token in range(tokenizer.size)]

    class Scripted(Sampler):
        left = None

        def __call__(self, logits):
            self.left = self.left or next(turns).encode()
            token = super().__call__(logits + [100 * len(raw) * self.left.startswith(raw) for raw in spellings])
            self.left = self.left.removeprefix(spellings[token])
            return token

    return Scripted
