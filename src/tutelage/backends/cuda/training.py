"""A model's forward and backward passes over a micro-batch, each replayed as one CUDA graph."""

import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutelage.backends.cuda.graphs import GraphPool, padded_size
from tutelage.backends.cuda.tree_attention import TreeAttention
from tutelage.backends.torch.attention import subtree_ends
from tutelage.batch import Batch
from tutelage.packing import round_up

SMALLEST_STEP = 128  # between the sizes of graphs, in tokens


class _Passes(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class TrainingGraphs:
    """A `Replay`. A batch is padded to one of a few sizes. The backward graph adds to the weights' own `grad`."""

    def __init__(self, model: Any) -> None:
        self._model, self._warm, self._capacity = model, False, 0
        self._graphs: dict[int, _Passes] = {}
        self._unfinished: weakref.WeakSet[Any] = weakref.WeakSet()  # a pass whose backward may be still to come

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor | None:
        if model is not self._model or self._unfinished or not torch.is_grad_enabled():
            return None
        if not self._warm:  # libraries cannot start up inside a graph
            self._warm = True
            return None
        count = len(batch.tokens)
        size = padded_size(round_up(count, SMALLEST_STEP), 16)
        if size > self._capacity:
            self._start_over(size)
        self._inputs.copy_(self._padding)
        self._inputs[:, :count] = torch.stack([batch.tokens, batch.positions, subtree_ends(batch)])
        if size not in self._graphs:
            self._graphs[size] = self._capture(batch, size)
        return _Replayed.apply(self._anchor, self, self._graphs[size], count)

    def _start_over(self, capacity: int) -> None:
        """A graph reuses the memory of larger ones but not of smaller ones, so the largest is captured first."""
        model, self._capacity = self._model, capacity
        self._graphs, self._pool = {}, GraphPool()
        self._padding = torch.zeros(3, capacity, dtype=torch.long, device=model.device)
        self._padding[2] = torch.arange(1, capacity + 1)  # each token of padding sees only itself
        self._inputs, self._anchor = self._padding.clone(), torch.zeros((), device=model.device, requires_grad=True)
        self.hidden, self.grad = self._padding.new_zeros(2, capacity, model.config.hidden_size, dtype=model.norm.dtype)

        def alias(weight: nn.Parameter) -> nn.Parameter:
            own = nn.Parameter(weight.data, weight.requires_grad)
            own.grad = weight.grad
            return own

        # Autograd ties a weight to the stream on which it was first used, so the graphs have aliases of their own.
        self._twin = model.twin(alias)

    def _capture(self, batch: Batch, size: int) -> _Passes:
        def forward() -> Tensor:
            tokens, positions, ends = self._inputs[:, :size]
            attend = TreeAttention(self._twin.config, replace(batch, tokens=tokens, positions=positions), ends)
            hidden = self._twin(tokens, positions, attend)
            self.hidden[:size] = hidden.detach()
            return hidden

        graph, hidden = self._pool.capture(forward)
        return _Passes(graph, self._pool.capture(lambda: hidden.backward(self.grad[:size]))[0])


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, owner: TrainingGraphs, passes: _Passes, count: int) -> Tensor:
        ctx.owner, ctx.passes = owner, passes
        owner._unfinished.add(ctx)
        passes.forward.replay()
        return owner.hidden[:count].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        ctx.owner._unfinished.remove(ctx)
        ctx.owner.grad[: len(grad)], ctx.owner.grad[len(grad) :] = grad, 0
        ctx.passes.backward.replay()
        ctx.owner = ctx.passes = None  # or a loss that is kept would keep the graphs' memory
        return None, None, None, None
