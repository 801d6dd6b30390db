"""Rows of tokens, packed without padding into a prefix tree, so that a shared prefix is computed once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MULTIPLE = 16  # batches are padded to a multiple of this, since oneDNN compiles a kernel for each size
MIN_SHARED = 4  # a shorter common prefix saves less than its own segment costs


@dataclass(frozen=True)
class Example:
    """One row. `targets` holds the indices of the tokens that the model is asked to predict, in order."""

    tokens: list[int]
    targets: list[int]
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)  # for an objective, such as advantages

    @classmethod
    def at_end(cls, tokens: list[int]) -> "Example":
        """For a scalar head: one dummy target, so that the score is read at the last of the tokens."""
        return cls([*tokens, 0], [len(tokens)])

    def with_columns(self, **columns: Sequence[float]) -> "Example":
        return replace(self, columns={**self.columns, **columns})

    def cut(self, length: int) -> "Example":
        return Example(self.tokens[:length], [index for index in self.targets if index < length])

    @property
    def inputs(self) -> list[int]:
        """The tokens that some target depends on."""
        return self.tokens[: self.targets[-1]]

    @property
    def runs(self) -> list[range]:
        """Each unbroken run of targets. In a conversation, those are the answers."""
        targets = self.targets
        starts = [i for i, at in enumerate(targets) if not i or at != targets[i - 1] + 1]
        return [range(targets[a], targets[b - 1] + 1) for a, b in pairwise([*starts, len(targets)])]


Item = Example | tuple[Example, ...]  # a tuple is never split between batches, so that a loss can compare its members


def members(item: Item) -> tuple[Example, ...]:
    return item if isinstance(item, tuple) else (item,)


@dataclass(frozen=True)
class Segment:
    """Tokens `start:stop` of a batch. They continue from the last token of `parent`. Segments lie depth first."""

    start: int
    stop: int
    parent: int | None


class ForwardOptions(NamedTuple):
    """What training adds to a forward pass. It travels with the batch, so that a model holds no trainer state."""

    dropout: float = 0.0  # on the embedding and on each sublayer's output
    run_layer: Callable[..., Tensor] = nn.Module.__call__  # or a wrapper, such as activation checkpointing
    hidden: Tensor | None = None  # the previous pipeline stage's output, which replaces the embedding


PLAIN = ForwardOptions()


@dataclass(frozen=True)
class Batch:
    """The hidden state at `tokens[sources[i]]` predicts `targets[i]`. Targets keep the order of the examples."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    rows: Tensor  # [T]: how many examples share each token
    segments: list[Segment]
    sources: Tensor  # [N]
    targets: Tensor  # [N]
    items: Sequence[Item]
    places: list[list[int]]  # for each example, where its inputs are in `tokens`
    options: ForwardOptions = PLAIN

    @property
    def examples(self) -> list[Example]:
        return [example for item in self.items for example in members(item)]

    def column(self, name: str) -> Tensor:
        """One column of all the examples, concatenated."""
        values = [value for example in self.examples for value in example.columns[name]]
        return torch.tensor(values, dtype=torch.float32, device=self.tokens.device)

    def by_example(self, values: Tensor) -> Sequence[Tensor]:
        """[N] -> each example's part."""
        return values.split([len(example.targets) for example in self.examples])

    def totals(self, values: Tensor) -> Tensor:
        """[N] -> each example's sum, [E]."""
        return torch.stack([part.sum() for part in self.by_example(values)])

    def by_item(self, values: Tensor) -> Sequence[Tensor]:
        """[E] -> each item's part."""
        return values.split([len(members(item)) for item in self.items])


def pack(items: Sequence[Item], *, share: bool = True, device: torch.device | str = "cpu") -> Batch:
    """Pack examples into one batch. This is the one place where targets are shifted against inputs."""
    examples = [example for item in items for example in members(item)]
    rows = [example.inputs for example in examples]
    tokens: list[int] = []
    positions: list[int] = []
    counts: list[float] = []
    segments: list[Segment] = []
    places: list[list[int]] = [[] for _ in rows]

    everything = sorted(range(len(rows)), key=rows.__getitem__)
    pending: list[tuple[list[int], int, int | None]]
    pending = [(group, 0, None) for group in _branches(rows, everything, 0, share)]
    while pending:
        group, depth, parent = pending.pop()
        end = common_length(rows[group[0]], rows[group[-1]])  # sorted, so these two differ first
        segments.append(Segment(len(tokens), len(tokens) + end - depth, parent))
        tokens += rows[group[0]][depth:end]
        positions += range(depth, end)
        counts += [float(len(group))] * (end - depth)
        for row in group:
            places[row] += range(segments[-1].start, segments[-1].stop)
        pending += [(branch, end, len(segments) - 1) for branch in _branches(rows, group, end, share)]

    if filler := -len(tokens) % MULTIPLE:  # padding, as a segment with no targets
        segments.append(Segment(len(tokens), len(tokens) + filler, None))
        tokens += [0] * filler
        positions += [0] * filler
        counts += [0.0] * filler

    sources = [place[index - 1] for place, example in zip(places, examples, strict=True) for index in example.targets]
    targets = [example.tokens[index] for example in examples for index in example.targets]

    def tensor(values: Sequence[float], dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(device)

    shares = tensor(counts, np.float32)
    return Batch(tensor(tokens), tensor(positions), shares, segments, tensor(sources), tensor(targets), items, places)


def _branches(rows: list[list[int]], group: list[int], depth: int, share: bool) -> list[list[int]]:
    """Group the sorted rows that are longer than `depth` by their next tokens."""
    longer = (row for row in group if len(rows[row]) > depth)
    key = (lambda row: rows[row][depth : depth + MIN_SHARED]) if share else None
    return [list(branch) for _, branch in groupby(longer, key)]


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def micro_batches(
    items: Sequence[Item], budget: int, *, share: bool = True, device: torch.device | str = "cpu"
) -> Iterator[Batch]:
    """Cut items into batches of about `budget` stored tokens, or of the largest item's size if that is more."""

    def stored(item: Item, previous: list[int]) -> int:
        rows = [previous, *(example.inputs for example in members(item))]
        return sum(len(row) - (common_length(before, row) if share else 0) for before, row in pairwise(rows))

    budget = max([budget, *(stored(item, []) for item in items)])
    group: list[Item] = []
    size = 0
    for item in sorted(items, key=lambda item: members(item)[0].inputs):  # rows that start alike become neighbours
        added = stored(item, members(group[-1])[-1].inputs if group else [])
        if size + added > budget:
            yield pack(group, share=share, device=device)
            group, size, added = [], 0, stored(item, [])
        group.append(item)
        size += added
    if group:
        yield pack(group, share=share, device=device)


def lineage(segments: list[Segment], index: int | None) -> set[int]:
    """A segment and its ancestors."""
    found = set()
    while index is not None:
        found.add(index)
        index = segments[index].parent
    return found
