"""The bookkeeping of a paged KV cache (Kwon et al., 2023) with prefix caching. The runner owns the tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tutelage.config import MixerConfig, ModelConfig, RecurrentConfig
from tutelage.packing import GROUP, PAGE, round_up


@dataclass(frozen=True)
class KVCacheConfig:
    """The sizes of the cache's three pools."""

    pages: int  # for full-attention layers
    window: int = 0  # the widest window of the layers that use the sliding-window pool; 0 if there is no such pool
    window_pages: int = 0  # in that pool, which frees a page once it leaves the window
    states: int = 0  # for recurrent layers: one for each running sequence, and snapshots of prefixes

    def in_window_pool(self, mixer: MixerConfig) -> bool:
        return 0 < (mixer.window or 0) <= self.window


def window_pages_needed(window: int, tokens: int) -> int:
    """The most sliding-window pages that a step of this many tokens reads."""
    return -(-(window + tokens) // PAGE) + 1


def plan_kv_cache(
    config: ModelConfig, budget: int, itemsize: int, slots: int, step_tokens: int, slides: bool
) -> KVCacheConfig:
    """Split `budget` bytes: up to half for states, and up to half of the rest for the sliding-window pool."""
    mixers, most = [layer.mixer for layer in config.layers], slots * -(-config.max_seq_len // PAGE)
    state_bytes = 4 * sum(map(_state_size, config.recurrent))
    states = max(1, min(2 * slots, budget // 2 // state_bytes)) if state_bytes else 0
    budget -= states * state_bytes

    def page_bytes(cache: KVCacheConfig, windowed: bool) -> int:
        shapes = (mixer.cached for mixer in mixers if cache.in_window_pool(mixer) == windowed)
        return PAGE * itemsize * sum(heads * round_up(width, GROUP) for heads, *widths in shapes for width in widths)

    single_pool = max(1, min(most, budget // max(1, page_bytes(KVCacheConfig(0), False))))
    window = max((mixer.window for mixer in mixers if mixer.window and mixer.window < config.max_seq_len), default=0)
    needed = window_pages_needed(window, step_tokens)
    if slides or not window or single_pool < needed:  # a context shift may bring old tokens back into a window
        return KVCacheConfig(single_pool, states=states)
    full, windowed = (page_bytes(KVCacheConfig(0, window), each) for each in (False, True))
    window_pages = min(single_pool, max(needed, budget // 2 // windowed)) if full else single_pool
    pages = min(most, (budget - window_pages * windowed) // full) if full else most
    return KVCacheConfig(pages, window, window_pages, states)


def _state_size(mixer: RecurrentConfig) -> int:
    heads, key_dim, value_dim = mixer.state_shape
    return heads * key_dim * round_up(value_dim, GROUP) + (mixer.conv_kernel_size - 1) * mixer.conv_channels


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of a full page's tokens and all those before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page is free, in use by one or more sequences, or idle: unused, but kept in the prefix cache."""

    def __init__(self, count: int, most_idle: int) -> None:
        self.count, self._most_idle = count, most_idle
        self._free = list(reversed(range(count)))  # a stack, so that memory is touched only as it is needed
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts = [0] * count
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if not self._free:
            self.forget(1)
        page = self._free.pop()
        self._ref_counts[page] = 1
        return page

    def forget(self, most: int | None = None) -> None:
        """Evict all idle pages, or the `most` least recently used."""
        for page in list(islice(self._idle, most)):
            del self._idle[page], self._page_of[self._key_of.pop(page)]
            self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Add a full page to the prefix cache."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        """Take a reference to the cached page with this key."""
        page = self._page_of[key]
        self._idle.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._ref_counts[page] > 1

    def make_writable(self, page: int) -> int:
        """Copy-on-write: swap a page for one that is safe to overwrite, which may be the same page."""
        if self.is_shared(page):
            self._ref_counts[page] -= 1
            return self.allocate()
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted after its continuations
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        self.forget(max(0, len(self._idle) - self._most_idle))
