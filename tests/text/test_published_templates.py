"""Under every real chat template, no message is refused or dropped, and what is trained is what is served."""

import re
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import chain
from pathlib import Path

import jinja2
import pytest
import tokenizers
from dialects import GRANITE4, encoder_of, published, trained_turns
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source
from tutelage.text.calls import CallReader
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import parse_messages
from tutelage.text.tokenizer import Tokenizer
from tutelage.text.tools import with_short_ids

# The files that end in _training are TRL's own edits, which no model is published with.
_FILES = sorted(path.name for path in (files("trl") / "chat_templates").iterdir())
NAMES = [GRANITE4, *(file.removesuffix(".jinja") for file in _FILES if re.fullmatch(r".*(?<!_training)\.jinja", file))]
every_template = pytest.mark.parametrize("name", NAMES)

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
MARKER = r"<[|｜][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": SCHEMA}}]

# A letter for each message: system, developer, user, assistant and tool; c calls a tool, w also has words, p makes two
# calls, and x makes one whose arguments were cut off.
CONVERSATIONS = [
    *("suaua", "sdua", "suasua", "usa", "suua", "uaaua", "saua", "aua", "sa", "sta"),
    *("suctaua", "suwtaua", "uptta", "up", "uctcta", "uctua", "ucua", "uctsa", "uxta", "uta", "stua"),
]


def conversation(letters):
    """The messages, and for each the texts that it holds."""
    messages, texts, unanswered = [], [], []
    for at, letter in enumerate(letters):
        role = {"s": "system", "d": "developer", "u": "user", "t": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "cpx" else f"Text{at}."}
        cities = [f"City{at}{n}" for n in range({"c": 1, "w": 1, "p": 2}.get(letter, 0))]
        arguments = ['{"city": "Os'] if letter == "x" else [{"city": city} for city in cities]
        if arguments:
            unanswered = [f"call_{at}_{n}" for n in range(len(arguments))]
            message["tool_calls"] = [
                {"id": id_, "function": {"name": "find", "arguments": each}}
                for id_, each in zip(unanswered, arguments, strict=True)
            ]
        if letter == "t" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        messages.append(message)
        texts.append([*filter(None, [message["content"]]), *cities])
    return parse_messages(messages), texts


@cache
def encoder_for(name):
    """A tokenizer with a token for each byte, and for each marker that the template spells."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id_ for id_, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder, source = tokenizers.decoders.ByteLevel(), published(name)
    backend.add_special_tokens([*NAMED.values(), *sorted(set(re.findall(MARKER, source)))])
    return ChatEncoder(Tokenizer(backend, NAMED), source, [])


def theirs(encoder, messages, **options):
    """What transformers renders, or None if that fails or leaves out a message."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for given in messages, as_parts:  # a vision model's template reads only parts
        with suppress(jinja2.TemplateError, ValueError, TypeError):
            text = render_jinja_template([given], chat_template=encoder.template, **NAMED, **options)[0][0]
            if all(message["content"].strip() in text for message in messages) and "'text': " not in text:
                return text
    return None


@every_template
def test_an_ordinary_prompt_is_that_of_transformers(name):
    encoder = encoder_for(name)
    added = "</s>" * name.startswith("glm")  # GLM's turns have no end token, so we add one

    def ours(messages, **options):
        return encoder.prompt_text(messages, **options).replace(added, "")

    for letters in "u", "uau", "su", "suau":
        messages = conversation(letters)[0]
        expected = theirs(encoder, messages, add_generation_prompt=True)
        assert ours(messages) == expected or (expected is None and "s" in letters)
    for begun in ("Well",) if added else ("Well", "Well, "):
        messages = [*conversation("uau")[0], {"role": "assistant", "content": begun}]
        assert ours(messages, continue_final_message=True) == theirs(encoder, messages, continue_final_message=True)


@every_template
def test_each_turn_is_trained_after_the_prompt_that_serves_it_which_holds_every_message(name):
    for letters in CONVERSATIONS:
        if not (name == "gptoss" and "w" in letters):  # it takes the words beside a call for a thought, which it drops
            check_turns(encoder_for(name), letters)


def check_turns(encoder, letters, default_system=()):
    (messages, texts), decode = conversation(letters), encoder.tokenizer.decode
    tools = TOOLS if set(letters) & set("cwpxt") else None
    trained = [tuple(map(decode, turn)) for turn in trained_turns(encoder.examples(messages, tools))]
    for at in (at for at, letter in enumerate(letters) if letter in "acwp" and at > letters.find("u")):
        prompt = decode(encoder.prompt(messages[:at], tools))
        assert [text for text in chain(default_system, *texts[:at]) if prompt.count(text) != 1] == [], letters
        assert [before for before, written in trained if texts[at][0] in written] == [prompt], letters
        assert all(any(text in written for _, written in trained) for text in texts[at]), letters
    context = [texts[at][0] for at, letter in enumerate(letters) if letter in "sdut"]
    assert not any(text in written for text in context for _, written in trained), letters


@pytest.mark.parametrize("name", ["gemma", "gemma3", "mistral", "mistral_v3", "mistral_7b_v0_3", "mistral_nemo"])
def test_a_tuned_system_prompt_is_in_every_prompt_and_transformers_agrees(name):
    encoder = encoder_for(name).with_system("Old").with_system("Be brief.")
    for letters in "uaua", "uctaua":
        check_turns(encoder, letters, ["Be brief."])
    for letters in "uau", "suau":
        messages = conversation(letters)[0]
        assert encoder.prompt_text(messages) == theirs(encoder, messages, add_generation_prompt=True)
        assert ("Be brief." in encoder.prompt_text(messages)) == ("s" not in letters)


@pytest.mark.parametrize(
    "name", [GRANITE4, "qwen2_5", "qwen3_5_nothink", "llama3_2", "mistral_7b_v0_3", "mistral_nemo"]
)
def test_a_call_is_written_as_in_transformers_and_is_read_back_with_its_words(name):
    encoder, messages = encoder_for(name), with_short_ids(conversation("uctau")[0])
    assert encoder.prompt_text(messages, TOOLS) == theirs(encoder, messages, tools=TOOLS, add_generation_prompt=True)

    [(prompt, written)] = trained_turns(encoder.examples(conversation("uw")[0], TOOLS))
    decoder = encoder.decoder(prompt, shown=encoder.call_markers)
    words, parts = CallReader(encoder.call_format, {"find": SCHEMA}, []).push("".join(map(decoder.push, written[:-1])))
    assert (words, parts[0].name, "".join(part.arguments for part in parts)) == ("Text1.", "find", '{"city": "City10"}')


@pytest.mark.parametrize(
    ("name", "call"), [("lfm2_2_5_v4", "find(city='City1{}')"), ("lfm2-first", 'find(city="City1{}")')]
)
def test_lfm2_calls_in_python_whether_or_not_its_template_writes_calls(name, call, tmp_path):
    encoder = encoder_for(name) if name in NAMES else encoder_of(name, tmp_path)
    [(prompt, written)] = trained_turns(encoder.examples(conversation("up")[0], TOOLS))
    assert "List of tools" in encoder.tokenizer.decode(prompt)
    text = encoder.tokenizer.decode(written)
    assert text == f"<|tool_call_start|>[{call.format(0)}, {call.format(1)}]<|tool_call_end|><|im_end|>"
    parts = CallReader(encoder.call_format, {"find": SCHEMA}, []).push(text)[1]
    assert [part.arguments for part in parts if not part.name] == ['{"city": "City10"}', '{"city": "City11"}']


@pytest.mark.parametrize(
    ("name", "turn"), [("mistral_7b_v0_3", " Text{}.</s>"), ("gptoss", "<|channel|>final<|message|>Text{}.<|return|>")]
)
def test_a_turn_that_is_encoded_alone_is_written_as_the_template_writes_a_last_one(name, turn):
    encoder = encoder_for(name)
    turns = trained_turns(encoder.examples(conversation("suaua")[0]))
    assert [encoder.tokenizer.decode(written) for _, written in turns] == [turn.format(2), turn.format(4)]


def test_parallel_calls_keep_their_own_results_where_a_turn_takes_one_call():
    question, calls, first, second = conversation("uptt")[0]
    prompt = encoder_for("llama3_2").prompt_text([question, calls, second, first], TOOLS)
    assert re.findall(r"City\d+|Text\d", prompt) == ["Text0", "City11", "Text3", "City10", "Text2"]


def test_granites_own_tokenizer_gives_the_ids_of_transformers_with_tools():
    folder = Path(snapshot_download(GRANITE4, allow_patterns=["*.json", "*.jinja"]))
    encoder, oracle = load_encoder(Source(GRANITE4, folder)), AutoTokenizer.from_pretrained(folder)
    messages = conversation("suwtaupttasua")[0]
    assert encoder.example(messages, TOOLS).tokens == oracle.apply_chat_template(messages, TOOLS, return_dict=False)
    check_turns(encoder, "suwtauptta")
