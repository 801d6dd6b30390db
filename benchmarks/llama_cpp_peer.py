"""A peer for inference: llama.cpp, built for this machine and driven through `llama_decode`.

It does no sampling, detokenizing or HTTP, all of which count on our side.
"""

import ctypes
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np
from common import THREADS
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

BATCH = 2048  # llama.cpp's own default

_silence = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_silence, None)


def quantize(source: Path, kind: str) -> Path:
    target, settings = source.with_suffix(f".{kind}.gguf"), llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target


class Llama:
    def __init__(
        self, path: Path, streams: int, flash_attention: bool, context: int = 1024, draft_tokens: int = 0
    ) -> None:
        """`draft_tokens` come from prompt lookup, in `answer` only."""
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = context * streams, streams, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = THREADS
        self._context = llama.llama_init_from_model(self._model, settings)
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._streams, self._lookup = streams, LlamaPromptLookupDecoding(3, draft_tokens)
        self._prompt: list[int] = []  # that the cache starts with

    def _decode(self, entries: Sequence[tuple[int, int, int, bool]]) -> None:
        """Each entry is a token, its position, its sequence and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = token, position, 1, wanted
            batch.seq_id[i][0] = sequence
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")

    def prefill_speed(self, prompt: list[int], first_wanted: int = -1) -> float:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        first_wanted %= len(prompt)
        entries = [(t, i, s, i >= first_wanted) for s in range(self._streams) for i, t in enumerate(prompt)]
        start = time.perf_counter()
        for first in range(0, len(entries), BATCH):
            self._decode(entries[first : first + BATCH])
        self._prompt = prompt
        return len(entries) / (time.perf_counter() - start)

    def decode_speed(self, prompt: list[int], tokens: int) -> float:
        """The last prompt is not computed again, unless a recurrent or window layer cannot go back to it."""
        memory = llama.llama_get_memory(self._context)
        if not (
            prompt == self._prompt
            and llama.llama_memory_seq_pos_min(memory, 0) == 0
            and all(llama.llama_memory_seq_rm(memory, s, len(prompt), -1) for s in range(self._streams))
        ):
            self.prefill_speed(prompt)
        start = time.perf_counter()
        for step in range(tokens):
            self._decode([(1000 + step + s, len(prompt) + step, s, True) for s in range(self._streams)])
        return tokens * self._streams / (time.perf_counter() - start)

    def answer(self, prompt: list[int], tokens: int, stops: Collection[int]) -> tuple[int, float]:
        """The tokens of a greedy answer after its first, and their seconds."""
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

        def likeliest(row: int) -> int:
            return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (size,)).argmax())

        self.prefill_speed(prompt)
        text, start = [*prompt, likeliest(-1)], time.perf_counter()
        while text[-1] not in stops and len(text) < len(prompt) + tokens:
            drafts = self._lookup(np.array(text)).tolist() if self._lookup.num_pred_tokens else []
            self._decode([(token, len(text) - 1 + i, 0, True) for i, token in enumerate([text[-1], *drafts])])
            for row, draft in enumerate([*drafts, None]):
                text.append(likeliest(row))
                if text[-1] != draft or draft in stops:
                    break
            llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, len(text) - 1, -1)
        return len(text) - len(prompt) - 1, time.perf_counter() - start

    def logits(self, tokens: list[int], first: int, vocab_size: int) -> np.ndarray:
        self.prefill_speed(tokens, first)
        rows = (llama.llama_get_logits_ith(self._context, i) for i in range(first, len(tokens)))
        return np.stack([np.ctypeslib.as_array(row, (vocab_size,)) for row in rows])

    def __del__(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)
