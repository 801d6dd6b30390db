"""A peer for inference: OpenVINO GenAI, on the same GGUF files as llama.cpp. It is greedy, and given token ids."""

import time
from collections.abc import Collection
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from common import THREADS


class OpenVino:
    def __init__(self, path: Path, streams: int, paged: bool, draft_tokens: int = 0) -> None:
        """`draft_tokens` come from prompt lookup, which needs paged attention."""
        settings: dict = {"INFERENCE_NUM_THREADS": THREADS, "ATTENTION_BACKEND": "PA" if paged else "SDPA"}
        if paged:
            settings["scheduler_config"] = scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 8192, False
        self._batches = paged and streams > 1  # which only another pipeline takes
        if self._batches:
            self._pipeline = genai.ContinuousBatchingPipeline(
                path, scheduler, "CPU", {"INFERENCE_NUM_THREADS": THREADS}
            )
        else:
            self._pipeline = genai.LLMPipeline(
                path, "CPU", **settings, **{"prompt_lookup": True} if draft_tokens else {}
            )
        self._drafting = {"num_assistant_tokens": draft_tokens, "max_ngram_size": 3} if draft_tokens else {}
        self._streams = streams

    def _generate(self, prompt: list[int], tokens: int, **settings: object) -> tuple[int, float, float]:
        """How many tokens each stream wrote, and the seconds to its first and to its last."""
        settings |= {"max_new_tokens": tokens, "do_sample": False} | self._drafting
        ids, began = np.array([prompt] * self._streams, np.int64), time.perf_counter()
        if self._batches:
            prompts = [openvino.Tensor(row[None]) for row in ids]
            result = self._pipeline.generate(prompts, [genai.GenerationConfig(**settings)] * self._streams)[0]
            written = result.m_generation_ids[0]
        else:
            written = (result := self._pipeline.generate(openvino.Tensor(ids), **settings)).tokens[0]
        return len(written), result.perf_metrics.get_ttft().mean / 1000, time.perf_counter() - began

    def prefill_speed(self, prompt: list[int]) -> float:
        return len(prompt) / self._generate(prompt, 1)[2]

    def decode_speed(self, prompt: list[int], tokens: int) -> float:
        written, first, last = self._generate(prompt, tokens, ignore_eos=True)
        return (written - 1) * self._streams / (last - first)

    def answer(self, prompt: list[int], tokens: int, stops: Collection[int]) -> tuple[int, float]:
        """The tokens of a greedy answer after its first, and their seconds."""
        written, first, last = self._generate(prompt, tokens, stop_token_ids=set(stops))
        return written - 1, last - first
