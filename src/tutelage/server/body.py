"""Reads a request's body, up to a size limit, and validates its fields."""

import json
from collections.abc import AsyncGenerator
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.text.messages import check_json

MAX_BODY = 4 * 2**20  # about a million tokens
MAX_STOPS = 256  # each is searched for after every token

# Fields that do not change the answer, and are ignored.
BOOKKEEPING = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"})
BOOKKEEPING |= {"prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive"}
# Samplers of llama.cpp, Ollama and vLLM that this server lacks. Clients send them switched off, with these values.
OTHER_SAMPLERS: dict[str, list[Any]] = {
    **{name: [1] for name in ("typical_p", "tfs_z", "length_penalty", "skip_special_tokens")},
    **{name: [0] for name in ("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range")},
    **{name: [0] for name in ("min_tokens", "ignore_eos", "use_beam_search", "include_stop_str_in_output")},
}
BOOKKEEPING |= {"mirostat_tau", "mirostat_eta", "xtc_threshold", "dry_base", "dry_allowed_length"}  # unused while off

TokenLimit = Annotated[int, Field(ge=1)] | Literal[-1, -2] | None  # a negative one is no limit
Metadata = Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16)]


async def read_body(http: Request) -> bytes:
    return b"".join([part async for part in limited_stream(http, MAX_BODY)])


async def limited_stream(http: Request, limit: int, cure: str = "") -> AsyncGenerator[bytes, None]:
    size = 0
    try:
        async for part in http.stream():
            if (size := size + len(part)) > limit:
                raise ApiError(413, f"The request is over {limit // 2**20} MB.{cure}")
            yield part
    except ClientDisconnect:
        raise ApiError(400, "The request was cut short.") from None


class Body(BaseModel):
    """A null field counts as absent, and an unknown field is a 400."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # features that we lack, and the values that turn each off
    aliases: ClassVar[dict[str, str]] = {}  # other servers' names for our fields. Ours wins if both are sent

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            raw = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from None
        if not isinstance(raw, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {name: value for name, value in raw.items() if value is not None and name not in cls.ignored}
        for alias, name in cls.aliases.items():
            if alias in given:
                given.setdefault(name, given.pop(alias))
        for name, off in cls.unsupported.items():
            if name in given and given.pop(name) not in off:
                raise ApiError(400, f"This server does not support {name}.", name, "unsupported_parameter")
        for name, value in given.items():
            with as_bad_request(name):
                check_json({name: value}, name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0])
            reason = "this server does not know that field" if first["type"] == "extra_forbidden" else first["msg"]
            inner = "".join(f".{step}" for step in first["loc"][1:] if first["type"] == "missing")
            raise ApiError(400, f"{param}{inner}: {reason}.", param) from None


class ModelRequest(Body):
    model: str = ""


class GenerationRequest(ModelRequest):
    """The fields that chat completions, completions and responses share. None stands for the model's default."""

    aliases = {"repeat_penalty": "repetition_penalty"}

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int = Field(-1, ge=-1, lt=2**31)
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: dict[str, bool | None] = {}

    def sampling(self, llm: LLM) -> SamplingParams:
        if not all(0 <= token < llm.engine.vocab_size for token in self.logit_bias):
            raise ApiError(400, f"logit_bias: token ids run from 0 to {llm.engine.vocab_size - 1}.", "logit_bias")
        settings = {field.name: getattr(self, field.name) for field in fields(SamplingParams)}
        return llm.sampling(**settings | {"seed": None if self.seed == -1 else self.seed})  # as in vLLM
