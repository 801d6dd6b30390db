"""A model over a mesh of ranks: pipeline, tensor and data parallelism, applied from outside."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from tutelage.batch import Batch, Example, ForwardOptions, Item, members, pack
from tutelage.distributed import pipeline, tensor, world
from tutelage.distributed.placement import Forward, Objective, Placement
from tutelage.models.linear import Linear, named_linears
from tutelage.models.packed import hidden_at_targets
from tutelage.models.transformer import Transformer
from tutelage.options import TrainOptions


def make_mesh(options: TrainOptions) -> DeviceMesh:
    """Tensor parallelism gets neighbouring ranks, since it communicates the most."""
    ranks = torch.arange(world.size()).view(options.pp, options.dp or 1, options.tp).transpose(1, 2)
    return DeviceMesh(options.device, ranks, mesh_dim_names=("pp", "tp", "dp"))


class _Root(nn.Module):
    """DDP and FSDP hook `forward`, so all that touches the weights, the loss included, must run in one call."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward[T](self, function: Forward[T], batch: Batch) -> T:
        return function(self.model, batch)


def _zero_loss(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
    """A zero loss, with which a rank that has no batch left joins the others' collectives."""
    head = [weight.sum() for weight in model.head.parameters()]
    return 0 * sum(head, hidden_at_targets(model, batch).float().sum()), 0


class ParallelPlacement(Placement):
    """ZeRO (Rajbhandari et al., 2020) shards the optimizer's state (1), and gradients (2), and weights (3)."""

    def __init__(
        self,
        model: Transformer,
        mesh: DeviceMesh,
        zero: int,
        settle: Callable[[nn.Module], None],
        micro_batch: int | None,
        options: ForwardOptions,
    ) -> None:
        """`settle` casts a module and moves it to the device. Each layer is sharded at once, which bounds memory."""
        super().__init__(model, micro_batch, options)
        self._stage, self._zero = mesh["tp", "dp"], zero
        self._dp, self._tp, self._pp = mesh["dp"], mesh["tp"], mesh["pp"]
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}
        trains = any(weight.requires_grad for weight in model.parameters())
        self._sharded = zero == 3 or (zero == 2 and trains)
        self.replica, self.is_sharded = self._dp.get_local_rank(), self._sharded or mesh.size() > self._dp.size()
        self.replicas = self._dp.size()
        self._tied = [name for name, weight in model.named_parameters() if weight.requires_grad and self._is_tied(name)]
        self._meta_model = model.twin(lambda weight: nn.Parameter(weight.detach().to("meta"), False))
        self._root: Any = _Root(model)
        if self._pp.size() > 1:
            pipeline.keep_own_layers(model, self._pp)
        for layer in model.layers.values():
            if self._tp.size() > 1:
                tensor.shard(layer, self._tp)
            settle(layer)
            self._shard(layer)
        settle(model)
        self._shard(self._root)
        self._replicated = trains and not self._sharded and self._dp.size() > 1
        if self._replicated and self._pp.size() == 1:
            # Every rank has made the same weights and buffers, but for the experts' loads, which are each rank's own.
            buffers = [name for name, _ in self._root.named_buffers()]
            DDP._set_params_and_buffers_to_ignore_for_model(self._root, buffers)
            group, has_experts = self._dp.get_group(), bool(model.routers)
            self._root = DDP(self._root, process_group=group, find_unused_parameters=has_experts, init_sync=False)

    def _shard(self, module: nn.Module) -> None:
        if self._sharded:
            frozen = {weight for weight in module.parameters() if not weight.requires_grad and self._zero < 3}
            reshard = self._zero == 3 and module is not self._root
            fully_shard(module, mesh=self._dp, reshard_after_forward=reshard, ignored_params=frozen)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Balance the tokens: the longest item first, each to the least loaded replica."""
        loads, own = [0] * self._dp.size(), []
        sizes = [sum(len(example.tokens) for example in members(item)) for item in items]
        for index in sorted(range(len(items)), key=lambda index: -sizes[index]):
            loads[replica := loads.index(min(loads))] += sizes[index]
            own += [items[index]] * (replica == self.replica)
        return own

    def collect[T](self, value: T) -> list[T]:
        return world.all_gather(value, self._dp.get_group())

    def weights(self) -> dict[str, Tensor]:
        self._trained, parts = super().weights(), {}
        for name, weight in self._trained.items():
            parts[name], gradient = (self._local_shard(x) for x in (weight.detach(), weight.grad))
            parts[name].grad = gradient
        self._parts = parts
        return parts

    def _local_shard(self, x: Any) -> Tensor:
        """The rows that this replica updates, as a view."""
        if isinstance(x, DTensor):
            return x.to_local()
        size = -(-len(x) // self._dp.size())
        return x[self.replica * size : (self.replica + 1) * size] if self._zero else x

    def run[T](self, function: Forward[T], batches: Iterable[Batch]) -> Iterator[tuple[Batch, T]]:
        batches = list(batches)
        whole, missing = self._root if self._sharded else _Root(self.model), self._missing_batches(batches)
        yield from ((batch, whole(function, batch)) for batch in batches)
        for _ in range(missing):
            whole(_zero_loss, self._dummy_batch())
        for module in [*self.model.layers.values(), whole] if self._sharded else []:
            module.reshard()  # type: ignore[operator]  # or the next step would run on the weights gathered for this one

    def loss(self, objective: Objective, batches: Iterable[Batch], scale: float | None = None) -> tuple[float, int]:
        if scale and self._zero == 1:  # the trainer knows only this replica's rows of the gradients
            torch._foreach_zero_([weight.grad for weight in self._trained.values()])  # type: ignore[misc]
        if self._pp.size() > 1:
            total, terms = pipeline.through_pipeline(self.model, self._pp, objective, list(batches), scale)
        elif scale:
            total, terms = self._backward(objective, list(batches), scale * self._dp.size())  # DDP and FSDP average
        else:
            total, terms = super().loss(objective, batches)
        if scale:
            self._all_reduce_rest()
        sums = torch.tensor([total, terms], dtype=torch.float64, device=self.model.device) / self._tp.size()
        dist.all_reduce(sums)
        return sums[0].item(), round(sums[1].item())

    def _backward(self, objective: Objective, batches: list[Batch], scale: float) -> tuple[float, int]:
        idle = self._missing_batches(batches) or int(not batches)  # DDP too needs one backward pass on each rank
        work = [(objective, batch) for batch in batches] + [(_zero_loss, self._dummy_batch())] * idle
        total, terms = 0.0, 0
        for done, (function, batch) in enumerate(work, 1):
            with self._root.no_sync() if self._replicated and done < len(work) else nullcontext():
                loss, count = self._root(function, batch)
                (scale * loss).backward()
            total, terms = total + loss.item(), terms + count
        return total, terms

    def _missing_batches(self, batches: list[Batch]) -> int:
        return max(self.collect(len(batches))) - len(batches) if self._sharded else 0

    def _dummy_batch(self) -> Batch:
        batch = pack([Example([0, 0], [1])], device=self.model.device)
        batch.rows.zero_()
        return replace(batch, options=self.options) if self.model.training else batch

    def _all_reduce_rest(self) -> None:
        """The all-reduces that neither DDP nor FSDP does."""
        for router in self.model.routers:
            dist.all_reduce(router.load, group=self._dp.get_group())
        gradients: dict[str, Any] = {name: weight.grad for name, weight in self._trained.items()}
        for name, gradient in gradients.items():
            if self._replicated and self._pp.size() > 1:
                dist.all_reduce(gradient, group=self._dp.get_group())
            if self._tp.size() > 1 and tensor.has_partial_gradient(name):
                dist.all_reduce(cast(Tensor, self._parts[name].grad), group=self._tp.get_group())
        for name in self._tied:  # a middle stage adds zeros
            if name not in gradients:
                gradients[name] = torch.zeros(self._shapes[name], device=self.model.device)
            dist.all_reduce(gradients[name], group=self._pp.get_group())

    def _is_tied(self, name: str) -> bool:
        return name.startswith("embedding.") and self.model.config.tied and self._pp.size() > 1

    def norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """The global norm, in which a replicated shard counts once."""
        squares = torch.zeros((), device=self.model.device)
        for name, gradient in gradients.items():
            copies = (1 if self._zero else self._dp.size()) * (self._tp.size() if tensor.shard_dim(name) is None else 1)
            squares += gradient.square().sum() / copies / (2 if self._is_tied(name) else 1)
        dist.all_reduce(squares)
        return squares.sqrt()

    @torch.no_grad()
    def updated(self, names: Iterable[str]) -> None:
        for name in names if self._zero == 1 else []:
            weight = self._trained[name]
            shard, shape, stride = self._parts[name], weight.shape, weight.stride()
            weight.copy_(DTensor.from_local(shard, self._dp, [Shard(0)], shape=shape, stride=stride).full_tensor())

    def _layout(self, name: str, sharded: bool) -> list[Any]:
        axis = tensor.shard_dim(name) if self._tp.size() > 1 else None
        return [Replicate() if axis is None else Shard(axis), Shard(0) if sharded else Replicate()]

    def as_dtensor(self, name: str, part: Tensor, sharded: bool | None = None) -> Tensor:
        shape, layout = self._shapes[name], self._layout(name, bool(self._zero) if sharded is None else sharded)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part.to(self.model.device), self._stage, layout, shape=shape, stride=stride)

    def part(self, name: str, whole: Tensor) -> Tensor:
        layout = self._layout(name, bool(self._zero))
        return distribute_tensor(whole, self._stage, layout, src_data_rank=None).to_local()

    @torch.no_grad()
    def gathered(self, convert: Callable[[Linear], Linear]) -> Transformer:
        """Each of the layers' matrices goes through `convert` as soon as it is gathered."""
        copy = self._meta_model.twin()

        def fill(module: nn.Module, prefix: str) -> None:
            for name, weight in list(module.named_parameters(prefix)):
                if weight.is_meta:
                    own = self.model.get_parameter(name)
                    sharded = isinstance(own, DTensor)
                    whole: Any = self.as_dtensor(name, own.to_local() if isinstance(own, DTensor) else own, sharded)
                    holder, _, kind = name.rpartition(".")
                    setattr(copy.get_submodule(holder), kind, nn.Parameter(whole.full_tensor(), False))

        for name, linear in named_linears(copy.layers, "layers."):
            fill(linear, name)
            copy.set_submodule(name, convert(linear))
        fill(copy, "")
        return copy.to(self.model.device).eval()
