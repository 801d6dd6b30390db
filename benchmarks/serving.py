"""`tutelage serve`, over HTTP, beside the faster of llama.cpp and OpenVINO. INT4 is rounded plainly on all sides."""

import http.client
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import quoting
from common import Comparison, print_table, rounded_int4, server, spread
from llama_cpp_peer import Llama, quantize
from openvino_peer import OpenVino

from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.text.chat import ChatEncoder

NEW_TOKENS, STREAMS, PREFILL, LONG, ROUNDS = 128, 16, 512, 4000, 5
QUOTED_TOKENS = 160  # at most, in an answer that ends when the model ends it
PEER_TOKENS = 64  # its speed does not depend on the tokens, and is at its best on the first of them
QUESTION = [{"role": "user", "content": "Write a long story about a cat."}]
QUANTS = {"int8": "Q8_0", "int4": "Q4_0", "none": "F16"}

ONE, MANY, PROMPT = "Decode, 1 stream, no speculation", f"Decode, {STREAMS} streams", f"Prefill, {PREFILL} tokens"
FAR, QUOTES = f"Decode at {LONG:,} tokens of context, no speculation", "Answers that quote their prompt"
ORDINARY, GREEDY = "Decode, 1 stream", f"{QUOTES}, at temperature 0"
OWN_TASK = "Unseen prompts of its own task, at temperature 0"
_QUANTIZED = [ONE, ORDINARY, MANY, PROMPT, FAR, QUOTES, GREEDY]
WORKS = {"int8": _QUANTIZED, "int4": _QUANTIZED, "none": [ONE]}


class Timing(NamedTuple):
    sent: float
    first: float
    end: float
    tokens: int


def timed_request(port: int, messages: list[dict], **fields: object) -> Timing:
    """At temperature 1 unless `fields` has another, whatever the model's own default."""
    body = {"messages": messages, "temperature": 1, "stream": True, "stream_options": {"include_usage": True}} | fields
    connection, sent = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    events = [(time.perf_counter(), line) for line in connection.getresponse() if line[:7] == b"data: {"]
    return Timing(sent, events[0][0], events[-1][0], json.loads(events[-1][1][6:])["usage"]["completion_tokens"])


def _decode_speed(port: int, messages: list[dict], streams: int, encoder: ChatEncoder) -> float:
    """No answer may stop early."""
    fields = {"max_tokens": NEW_TOKENS, "logit_bias": dict.fromkeys(encoder.stop_ids, -100)}
    with ThreadPoolExecutor(streams) as pool:
        _, firsts, ends, tokens = zip(
            *pool.map(lambda _: timed_request(port, messages, **fields), range(streams)), strict=True
        )
    assert set(tokens) == {NEW_TOKENS}
    return streams * (NEW_TOKENS - 1) / (max(ends) - min(firsts))


def _prefill_speed(port: int, encoder: ChatEncoder) -> float:
    timing = timed_request(port, _fresh_prompt(encoder, PREFILL), max_tokens=1)
    return PREFILL / (timing.first - timing.sent)


def _quoting_speed(port: int, chats: list[list[dict]], **fields: object) -> float:
    """Over all the answers, whether or not the model did as it was asked."""
    timings = [timed_request(port, chat, max_tokens=QUOTED_TOKENS, **fields) for chat in chats]
    return sum(timing.tokens - 1 for timing in timings) / sum(timing.end - timing.first for timing in timings)


def _fresh_prompt(encoder: ChatEncoder, tokens: int) -> list[dict]:
    """Tokens that no cache has seen, from the first page on."""

    def chat(words: int) -> list[dict]:
        text = " ".join(random.choices(["the", "cat", "sat", "on", "a", "red", "mat", "and", "ran", "home"], k=words))
        return [{"role": "system", "content": "a " + text}, *QUESTION]

    return chat(tokens + 1 - len(encoder.prompt(chat(1))))


def _fastest_peer(
    path: Path, kind: str, streams: int, context: int, measure: Callable[[Any], float], drafts: bool = False
) -> tuple[str, Callable[[], float]]:
    """The peer and settings that are fastest in two trials: the kind of attention, and with `drafts` prompt lookup."""
    lookups = (0, 3, 8) if drafts else (0,)
    makers = [
        ("llama.cpp", partial(Llama, path, streams, flash, context, n)) for flash in (False, True) for n in lookups
    ]
    makers += [("OpenVINO", partial(OpenVino, path, streams, True, n)) for n in lookups]
    makers += [("OpenVINO", partial(OpenVino, path, streams, False))]
    best = 0.0, "", float
    for name, make in makers:
        try:
            peer = partial(measure, make())
        except RuntimeError as error:  # OpenVINO reads the GGUF files of a few families only
            print(f"{name} cannot open {path.name}: {error}", file=sys.stderr)
            continue
        best = max(best, (speed := max(peer(), peer()), f"{name} {kind}", peer), key=itemgetter(0))
        print(f"{name} {make.args[1:]}: {speed:.1f} tokens/s", file=sys.stderr)
    return best[1:]


def _peer_answering(prompts: list[list[int]], encoder: ChatEncoder, peer: Any) -> float:
    tokens, seconds = zip(*(peer.answer(prompt, QUOTED_TOKENS, encoder.stop_ids) for prompt in prompts), strict=True)
    return sum(tokens) / sum(seconds)


def compare(
    model: str, fp32_gguf: Path, rounds: int = ROUNDS, works: Mapping[str, list[str]] = WORKS, asked: Sequence[str] = ()
) -> list[Comparison]:
    """`works` has those for each quantization. `asked` are the prompts of `OWN_TASK`."""
    found = [row for quant in works for row in _beside(model, quant, fp32_gguf, works[quant], rounds, asked)]
    table = [[r.work, r.quant.upper(), spread(r.ours), r.peer, spread(r.theirs), f"{r.ratio:.2f}x"] for r in found]
    print_table(
        f"Serving {model}", [["Tokens/s", "Weights", "Tutelage", "Fastest peer", "Its figure", "Ratio"], *table]
    )
    return found


def _beside(
    model: str, quant: str, fp32_gguf: Path, works: list[str], rounds: int, asked: Sequence[str]
) -> Iterator[Comparison]:
    encoder, path = load_encoder(locate(model)), quantize(fp32_gguf, QUANTS[quant])
    far, chats = _fresh_prompt(encoder, LONG), [[{"role": "user", "content": q}] for q in asked or quoting.REQUESTS]
    prompt, long_prompt = encoder.prompt(QUESTION), encoder.prompt(_fresh_prompt(encoder, PREFILL))
    prompts = list(map(encoder.prompt, chats))
    answering, shortest = partial(_peer_answering, prompts, encoder), min(prompts, key=len)

    def decoding(tokens: list[int]) -> Callable[[Any], float]:
        return lambda peer: peer.decode_speed(tokens, PEER_TOKENS)

    served = rounded_int4(model, path.with_name("rounded")) if quant == "int4" else model
    with server(served, quant) as usual, server(served, quant, "--speculation", "off") as plain:
        sides = {
            ONE: (partial(_decode_speed, plain, QUESTION, 1, encoder), 1, 1024, decoding(prompt)),
            ORDINARY: (partial(_decode_speed, usual, QUESTION, 1, encoder), 1, 1024, decoding(prompt)),
            MANY: (partial(_decode_speed, usual, QUESTION, STREAMS, encoder), STREAMS, 256, decoding(prompt)),
            PROMPT: (partial(_prefill_speed, usual, encoder), 1, 1024, lambda peer: peer.prefill_speed(long_prompt)),
            FAR: (partial(_decode_speed, plain, far, 1, encoder), 1, 4096, decoding(encoder.prompt(far))),
            QUOTES: (partial(_quoting_speed, usual, chats), 1, 1024, decoding(shortest)),
            GREEDY: (partial(_quoting_speed, usual, chats, temperature=0), 1, 1024, answering, True),
        }
        sides[OWN_TASK] = sides[GREEDY]
        for work in works:
            ours, (name, theirs) = sides[work][0], _fastest_peer(path, QUANTS[quant], *sides[work][1:])
            row = Comparison(work, model, "tokens/s", name, [], [], quant)
            for _ in range(rounds):  # interleaved, so that a slow spell of the machine falls on both
                for runs, measure in (row.ours, ours), (row.theirs, theirs):
                    time.sleep(0.1)  # for the other side's threads to stop spinning
                    runs.append(measure())
            yield row
