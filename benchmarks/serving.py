"""`tutelage serve`, over HTTP, beside llama.cpp. INT4 is rounded to nearest on both sides."""

import http.client
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import quoting
from common import Comparison, print_table, rounded_int4, server, spread
from llama_cpp_peer import Llama, quantize

from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.text.chat import ChatEncoder

NEW_TOKENS, STREAMS, PREFILL, LONG, ROUNDS = 128, 16, 512, 4000, 5
QUOTED_TOKENS = 160  # at most, in an answer that ends when the model ends it
PEER_TOKENS = 64  # its speed does not depend on the tokens, and is at its best on the first of them
QUESTION = [{"role": "user", "content": "Write a long story about a cat."}]
QUANTS = {"int8": "Q8_0", "int4": "Q4_0"}

ONE, MANY, PROMPT = "Decode, 1 stream, no speculation", f"Decode, {STREAMS} streams", f"Prefill, {PREFILL} tokens"
FAR, QUOTES = f"Decode at {LONG:,} tokens of context, no speculation", "Answers that quote their prompt"
ORDINARY, GREEDY = "Decode, 1 stream", f"{QUOTES}, at temperature 0"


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


def _at_its_best(path: Path, streams: int, context: int, measure: Callable[[Llama], float]) -> Callable[[], float]:
    """With flash attention on or off, whichever is faster in two trials."""
    peers = [partial(measure, Llama(path, streams, flash, context)) for flash in (False, True)]
    trials = [(peer(), index) for _ in range(2) for index, peer in enumerate(peers)]
    return peers[max(trials)[1]]


def _beside(model: str, quant: str, path: Path, works: list[str], rounds: int) -> list[Comparison]:
    encoder = load_encoder(locate(model))
    far, chats = _fresh_prompt(encoder, LONG), [[{"role": "user", "content": text}] for text in quoting.REQUESTS]
    prompt, long_prompt = encoder.prompt(QUESTION), encoder.prompt(_fresh_prompt(encoder, PREFILL))
    shortest = min(map(encoder.prompt, chats), key=len)

    def decoding(tokens: list[int]) -> Callable[[Llama], float]:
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
            GREEDY: (partial(_quoting_speed, usual, chats, temperature=0), 1, 1024, decoding(shortest)),
        }
        found = []
        for work in works:
            ours, theirs = sides[work][0], _at_its_best(path, *sides[work][1:])
            found.append(row := Comparison(work, model, "tokens/s", f"llama.cpp {QUANTS[quant]}", [], [], quant))
            for _ in range(rounds):  # interleaved, so that a slow spell of the machine falls on both
                for runs, measure in (row.ours, ours), (row.theirs, theirs):
                    time.sleep(0.1)  # for the other side's threads to stop spinning
                    runs.append(measure())
        return found


def compare(model: str, fp32_gguf: Path, rounds: int = ROUNDS, brief: bool = False) -> list[Comparison]:
    """`brief` leaves out INT4, and the work that needs a long prompt or a trained model."""
    works = [ONE, MANY, PROMPT] if brief else [ONE, ORDINARY, MANY, PROMPT, FAR, QUOTES, GREEDY]
    found = [
        row
        for quant in (["int8"] if brief else QUANTS)
        for row in _beside(model, quant, quantize(fp32_gguf, QUANTS[quant]), works, rounds)
    ]
    table = [
        [row.work, f"{row.quant.upper()}, {row.peer}", spread(row.ours), spread(row.theirs), f"{row.ratio:.2f}x"]
        for row in found
    ]
    print_table(f"Serving {model}", [["Tokens/s", "Weights", "Tutelage", "llama.cpp", "Ratio"], *table])
    return found
