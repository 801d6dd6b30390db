"""Loads and saves the tokenizer, chat template and stop tokens of a Hugging Face model folder."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from tutelage.errors import UserError
from tutelage.formats.files import read_json, write_json, write_text
from tutelage.formats.generation_config import save_generation_config
from tutelage.formats.hub import Source
from tutelage.models.family import families
from tutelage.text.chat import ChatEncoder
from tutelage.text.tokenizer import Tokenizer

_NAMED = "bos_token", "eos_token", "pad_token", "unk_token"

TokenizerCache = dict[str, Tokenizer]  # by a hash of their files


def load_encoder(source: Source, cache: TokenizerCache | None = None) -> ChatEncoder:
    """Encoders that are loaded with one `cache` share equal tokenizers, each of which takes tens of megabytes."""
    config, generation = read_json(source.file("config.json")), read_json(source.file("generation_config.json"))
    settings = read_json(source.file("special_tokens_map.json")) | read_json(source.file("tokenizer_config.json"))
    try:
        backend = tokenizers.Tokenizer.from_file(str(source.file("tokenizer.json")))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"Cannot load {source.name}: it has no readable tokenizer.json ({error}).") from None
    _split_as_transformers_does(backend, settings, config.get("model_type", ""))

    stops = [token for part in (generation, config, config.get("text_config") or {}) for token in _stops(part)]
    named = {key: settings.pop(key, None) for key in _NAMED}
    named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items() if token}
    if "eos_token" not in named:
        if not stops or backend.id_to_token(stops[0]) is None:
            raise UserError(
                f"Cannot load {source.name}: it names no end token. Set eos_token in tokenizer_config.json."
            )
        named["eos_token"] = backend.id_to_token(stops[0])

    # Some folders list a token only in their settings.
    listed = sorted(settings.pop("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = [AddedToken(**token) for _, token in listed] + [AddedToken(text, special=True) for text in named.values()]
    tokens += [AddedToken(text, special=True) for text in _extra(settings) if backend.token_to_id(text) is not None]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    firsts = {token.content: token for token in tokens[::-1]}
    backend.add_tokens([token for token in tokens if token.content not in known and token is firsts[token.content]])

    template = settings.pop("chat_template", None) or read_json(source.file("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if source.file("chat_template.jinja").is_file():
        template = source.file("chat_template.jinja").read_text("utf-8-sig")
    tokenizer = Tokenizer(backend, settings | named)
    if cache is not None:
        facts = repr((tokenizer.settings, listed, config.get("model_type"))).encode()
        tokenizer = cache.setdefault(sha256(source.file("tokenizer.json").read_bytes() + facts).hexdigest(), tokenizer)
    return ChatEncoder(tokenizer, template, stops)


def save_encoder(
    folder: Path,
    encoder: ChatEncoder,
    source: Source,
    temperature: float | None = None,
    structured: dict[str, Any] | None = None,
) -> list[int]:
    """Write the template in both places where programs look for it. Returns the stop tokens, the usual one first.

    `temperature` and `structured` are a tuned model's defaults for decoding. Without them, the source's are kept.
    """
    tokenizer = encoder.tokenizer
    write_text(folder / "tokenizer.json", tokenizer.definition().to_str())
    template = {"chat_template": encoder.template} if encoder.template else {}
    write_json(folder / "tokenizer_config.json", tokenizer.settings | template)
    if encoder.template:
        write_text(folder / "chat_template.jinja", encoder.template)
    stops = sorted(
        encoder.stop_ids, key=lambda token: (tokenizer.spelling(token) != tokenizer.settings["eos_token"], token)
    )
    save_generation_config(folder, source, stops, temperature, structured)
    return stops


def _stops(config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    return [value] if isinstance(value, int) else value or []


def _extra(settings: dict[str, Any]) -> list[str]:
    """The additional special tokens, which tokenizer_config.json gives as a list or as a dict."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    tokens = extra.values() if isinstance(extra, dict) else extra
    return [token["content"] if isinstance(token, dict) else token for token in tokens]


def _split_as_transformers_does(backend: tokenizers.Tokenizer, settings: dict[str, Any], model_type: str) -> None:
    """For two tokenizer classes, transformers 5 sets aside the file's rule for splitting text, and uses its own."""
    kind = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type not in families() or kind not in families()[model_type].rebuilt_tokenizers:
        return
    prefix_space = settings.get("add_prefix_space")
    if kind == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    if kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
