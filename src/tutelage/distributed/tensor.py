"""Tensor parallelism (Shoeybi et al., 2019). Each rank has some of a layer's heads and hidden units.

A sublayer's first matrices are column-parallel and its last is row-parallel: one all-reduce forward, and one backward.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from tutelage.config import AttentionConfig, MLPConfig, ModelConfig
from tutelage.errors import UserError

_ROW_PARALLEL = "mixer.out", "mlp.down"


def check_divisible(config: ModelConfig, ranks: int) -> None:
    cure = "Use --pp, or --dp with --zero 3."
    for layer in config.layers:
        if not (isinstance(layer.mixer, AttentionConfig) and isinstance(layer.mlp, MLPConfig)):
            raise UserError(f"--tp cannot cut latent attention, recurrent layers or experts. {cure}")
        if layer.mixer.qk_norm == "all_heads":
            raise UserError(f"--tp cannot cut a norm that spans all heads. {cure}")
        for name, count in ("key-value heads", layer.mixer.kv_heads), ("hidden units", layer.mlp.intermediate_size):
            if count % ranks:
                raise UserError(f"--tp {ranks} does not divide the model's {count} {name}. {cure}")


def shard_dim(name: str) -> int | None:
    """The axis on which a layer's parameter is sharded. LoRA's A reads the inputs, and its B makes the outputs."""
    if not name.startswith("layers.") or "norm" in name:
        return None
    kind = name.rpartition(".")[2]
    if any(f".{last}." in name for last in _ROW_PARALLEL):
        return 1 if kind in ("weight", "a") else None
    return None if kind == "a" else 0


def has_partial_gradient(name: str) -> bool:
    """Whether each rank holds the whole parameter, but uses it on only its own heads or units."""
    inside = ".mixer." in name or ".mlp." in name
    return inside and shard_dim(name) is None and not name.endswith("bias")


def shard(layer: nn.Module, mesh: DeviceMesh) -> None:
    for name, parameter in list(layer.named_parameters()):
        if (axis := shard_dim(f"layers.0.{name}")) is not None:
            own = parameter.detach().chunk(mesh.size(), axis)[mesh.get_local_rank()].clone()
            module, _, kind = name.rpartition(".")
            setattr(layer.get_submodule(module), kind, nn.Parameter(own, parameter.requires_grad))
    for last in _ROW_PARALLEL:
        _add_all_reduces(layer.get_submodule(last.partition(".")[0]), layer.get_submodule(last), mesh)


def _add_all_reduces(sublayer: nn.Module, last: Any, mesh: DeviceMesh) -> None:
    def enter(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        copied = DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, [Replicate()])
        return copied.to_local(grad_placements=[Partial()]), *inputs[1:]

    def leave(_: nn.Module, __: Any, y: Tensor) -> Tensor:
        y = DTensor.from_local(y, mesh, [Partial()]).full_tensor()
        return y if last.bias is None else y - (mesh.size() - 1) * last.bias.detach()  # each rank added the bias

    sublayer.register_forward_pre_hook(enter)
    sublayer.register_forward_hook(leave)
