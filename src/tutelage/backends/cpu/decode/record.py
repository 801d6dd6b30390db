"""Records a model's forward pass as instructions, by running it on tracers in place of tensors.

`Value` has a method for each operation of `ops`, so the recorder knows operations and never models.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.backends.cpu.decode.dot import RECORD
from tutelage.backends.cpu.decode.instruction import INSTRUCTION, Kind
from tutelage.config import Activation, MoEConfig, QueryScaling
from tutelage.hardware import lazy_zeros
from tutelage.packing import GROUP, LANES, ExactWeight, QuantizedWeight, round_up


@dataclass(frozen=True)
class Value:
    """Rows of `heads * width` floats, as many as a step brings. Views of the same memory have the same `number`."""

    recorder: "Recorder"
    number: int
    heads: int
    width: int
    dtype = torch.float32

    @property
    def size(self) -> int:
        return self.heads * self.width

    @property
    def stride(self) -> int:
        return round_up(self.size, GROUP)

    def unflatten(self, _: int, shape: tuple[int, int]) -> "Value":
        return replace(self, heads=self.size // shape[1], width=shape[1])

    def flatten(self, _: int) -> "Value":
        return replace(self, heads=1, width=self.size)

    def _map(self, kind: Kind, size: int | None = None, **fields: Any) -> "Value":
        """Emit an instruction whose result has this value's shape, or else `size` floats a row."""
        out = self.recorder.value(size or self.size)
        self.recorder.emit(kind, self, out=out, out_stride=out.stride, **fields)
        return out if size else replace(out, heads=self.heads, width=self.width)

    def _padded(self, weight: Tensor) -> Tensor:
        """[..., size] -> [..., stride], in fp32."""
        return F.pad(weight.float(), (0, self.stride - self.size))

    def __add__(self, other: "Value") -> "Value":
        return self._map(Kind.ADD, y=other)

    def __mul__(self, factor: "float | Tensor | Value") -> "Value":
        if isinstance(factor, Value):
            assert factor.heads == self.heads and factor.width in (1, self.width)
            return self._map(Kind.MULTIPLY, y=factor, y_stride=factor.stride, y_width=factor.width)
        if isinstance(factor, Tensor) and factor.numel() > 1:  # the same for every row
            row = self._padded(factor.expand(self.heads, self.width).flatten())
            return self._map(Kind.MULTIPLY, y=row, y_width=self.width)
        return self._map(Kind.SCALE, number=float(factor))

    def to(self, _: torch.dtype) -> "Value":
        return self

    def split(self, widths: list[int], _: int) -> list["Value"]:
        starts = accumulate(widths, initial=0)
        return [self._by_head(Kind.SPLIT, self.heads, width, y_width=width, window=next(starts)) for width in widths]

    def softcap(self, limit: float) -> "Value":
        return self._map(Kind.SOFTCAP, number=limit)

    def softplus(self, bias: Tensor) -> "Value":
        return self._map(Kind.SOFTPLUS, bias=bias.float())

    def causal_conv1d(self, weight: Tensor, bias: Tensor | None, state: Tensor, table: Tensor) -> "Value":
        weight, bias = self._padded(weight.flatten(1).T), None if bias is None else self._padded(bias)
        return self._map(Kind.CAUSAL_CONV1D, weight=weight, bias=bias, window=len(weight), state=state, table=table)

    def scan(
        self, k: "Value", v: "Value", log_decay: "Value", beta: "Value | None", state: Tensor, table: Tensor
    ) -> "Value":
        inputs = {"y": k, "v": v, "beta": beta, "log_decay": log_decay, "state": state, "table": table}
        return self._by_head(Kind.SCAN, v.heads, v.width, kv_heads=v.heads, y_width=v.width, **inputs)

    def embedding(self, table: Tensor | QuantizedWeight) -> "Value":
        if isinstance(table, Tensor):
            table, width = table if table.dtype == torch.bfloat16 else table.float(), table.shape[1]
            return self._map(Kind.EMBEDDING, width, weight=table, width=width, itemsize=table.itemsize)
        assert table.bits == 8
        return self._map(Kind.EMBEDDING_INT8, table.inputs, weight=table.values, scales=table.scales)

    def _input_of(self, weight: QuantizedWeight | ExactWeight) -> tuple["Value", str]:
        """This value as that weight's kernel reads it, and the end of the kernel's `Kind`."""
        if isinstance(weight, ExactWeight):
            return self, "EXACT"
        return self.recorder.quantized(self, weight.bits), f"INT{weight.bits}"

    def linear(self, weight: QuantizedWeight | ExactWeight, bias: Tensor | None) -> "Value":
        x, kind = self._input_of(weight)
        return x._map(
            Kind[f"LINEAR_{kind}"],
            weight.outputs,
            waits=not self.recorder.has_just_multiplied(x),
            stride=self.stride,
            weight=weight.values,
            scales=weight.scales,
            itemsize=weight.values.itemsize,
            bias=None if bias is None else F.pad(bias.float(), (0, -len(bias) % LANES)),
            blocks=len(weight.values),
        )

    def norm(self, weight: Tensor, bias: Tensor | None, eps: float, _: torch.dtype) -> "Value":
        return self._map(Kind.NORM, weight=weight.float(), bias=None if bias is None else bias.float(), number=eps)

    def sincos(self, frequencies: Tensor, amplitude: float, growth: QueryScaling) -> "Value":
        width, scaling = 2 * frequencies.shape[1], {"number": amplitude, "rate": growth.rate, "window": growth.period}
        return self._map(Kind.SINCOS, width, weight=frequencies, width=width, **scaling)

    def rope(self, sincos: "Value") -> "Value":
        return self._map(Kind.ROPE, y=sincos, y_stride=sincos.stride, y_width=sincos.width)

    def activate(self, activation: Activation, up: "Value | None") -> "Value":
        return self._map(Kind[activation.upper()], y=up)

    def attend(self, k: "Value | None", v: "Value | None", scale: float, window: int, **cache: Any) -> "Value":
        """`cache` has an instruction's `keys`, `values`, `itemsize`, `table` and `kv_heads`."""
        if k:
            self.recorder.emit(Kind.WRITE_CACHE, k, y=v, **cache)
        return self._map(Kind.ATTEND, number=scale, window=window, **cache)

    def _by_head(self, kind: Kind, heads: int, size: int, /, **fields: Any) -> "Value":
        return replace(self._map(kind, heads * size, **fields), heads=heads, width=size)

    def select(self, offsets: Tensor) -> "Value":
        return self._by_head(Kind.SELECT, self.heads, len(offsets), weight=offsets.int(), y_width=len(offsets))

    def concat(self, y: "Value") -> "Value":
        return self._by_head(Kind.CONCAT, self.heads, self.width + y.width, y=y, y_stride=y.stride, y_width=y.width)

    def per_head_linear(self, weight: Tensor) -> "Value":
        outputs = weight.shape[1]
        return self._by_head(Kind.PER_HEAD_LINEAR, self.heads, outputs, weight=weight.float(), y_width=outputs)

    def multi_lora(self, y: "Value", a: Tensor, b: Tensor, ids: Tensor) -> "Value":
        assert a.dtype == b.dtype != torch.bfloat16 and (a.shape[1], b.shape[2]) == (self.stride, y.stride)
        fields = {"weight": a, "scales": b, "itemsize": a.itemsize, "window": a.shape[2], "table": ids}
        self.recorder.emit(Kind.MULTI_LORA, self, y=y, y_stride=y.stride, **fields)
        return y

    def route(self, weight: Tensor, bias: Tensor, config: MoEConfig) -> "Value":
        names = "active", "groups", "active_groups", "normalised", "softmax"
        settings = {name: getattr(config, name) for name in names}
        size = 2 * config.active + config.experts + config.groups
        routing = self.per_head_linear(weight[None])._map(Kind.ROUTE, size, bias=bias, number=config.scale, **settings)
        self.recorder.active[routing.number] = config.active
        return routing

    def permute(self, _: "Value") -> "Value":
        """Nothing is copied: a row's one head, padded to whole groups, stands for all its experts' inputs."""
        return replace(self, width=self.stride)

    def grouped_linear(self, routing: "Value", experts: Sequence[Any]) -> "Value":
        weights: list[QuantizedWeight | ExactWeight] = [expert.packed for expert in experts]
        values, scales = [weight.values for weight in weights], [w.scales for w in weights if w.scales is not None]
        x, kind = self._input_of(weights[0])
        outputs, active = weights[0].outputs, self.recorder.active[routing.number]
        self.recorder.memory += values + scales
        return x._by_head(
            Kind[f"GROUPED_LINEAR_{kind}"],
            active,
            round_up(outputs, GROUP),
            heads=self.heads,
            width=self.width,
            y=routing,
            y_stride=routing.stride,
            y_width=outputs,
            active=active,
            weight=torch.tensor([own.data_ptr() for own in values]),
            scales=torch.tensor([own.data_ptr() for own in scales]),
            itemsize=values[0].itemsize,
            blocks=len(weights) * round_up(outputs, GROUP) // LANES,
        )

    def unpermute(self, routing: "Value", width: int) -> "Value":
        return self._map(Kind.UNPERMUTE, width, y=routing, y_stride=routing.stride)


@dataclass(frozen=True)
class Program:
    instructions: np.ndarray
    result: np.ndarray  # [rows, size], overwritten by each replay
    memory: list[Tensor]  # all that the instructions point to, which must not be freed


class Recorder:
    """Collects the instructions of one program, for steps of at most `rows` tokens."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.values = 0
        self.buffers: dict[int, Tensor] = {}
        self.emitted: list[dict[str, Any]] = []
        self.records: dict[tuple[int, int], Value] = {}
        self.active: dict[int, int] = {}  # how many experts each routing gives a row
        self.memory: list[Tensor] = []

    def value(self, size: int) -> Value:
        self.values += 1
        return Value(self, self.values, 1, size)

    def input(self, size: int, dtype: torch.dtype) -> tuple[Any, np.ndarray]:
        """A tracer, and the array to fill before each replay: [rows] of integers or [rows, size] of floats."""
        value = self.value(size)
        shape = (self.rows, value.stride) if dtype.is_floating_point else (self.rows,)
        self.buffers[value.number] = buffer = torch.zeros(shape, dtype=dtype)
        return value, buffer.numpy()[..., :size] if dtype.is_floating_point else buffer.numpy()

    def emit(self, kind: Kind, x: Value, **fields: Any) -> None:
        shape = {"stride": x.stride, "heads": x.heads, "width": x.width}
        self.emitted.append({"kind": kind, "waits": True, "x": x} | shape | fields)

    def quantized(self, x: Value, bits: int) -> Value:
        """x as 8-bit records, shared by all its matmuls."""
        if (x.number, bits) not in self.records:
            records = self.value(x.stride // GROUP * RECORD // 4)
            self.emit(Kind.QUANTIZE, x, out=records, number=2 ** (bits - 1))
            self.records[x.number, bits] = records
        return self.records[x.number, bits]

    def has_just_multiplied(self, x: Value) -> bool:
        """Whether the last instruction is a matmul of x, beside which another may run."""
        return any(op["x"] == x and op["kind"].name.startswith("LINEAR") for op in self.emitted[-1:])

    def finish(self, result: Value) -> Program:
        """Give each value a buffer, reusing those of dead values so that the working set stays in the cache."""
        last_use = {v.number: i for i, op in enumerate(self.emitted) for v in op.values() if isinstance(v, Value)}
        # Only values of one size and type share a buffer, so its padding stays zero.
        free: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        records = {value.number for value in self.records.values()}
        kept = {result.number, *self.buffers}
        instructions = np.zeros(len(self.emitted), INSTRUCTION)
        memory = self.memory
        for index, op in enumerate(self.emitted):
            if out := op.get("out"):
                pool = free[out.size, out.number in records]
                self.buffers[out.number] = pool.pop() if pool else _buffer(self.rows, out.stride)
            for name, field in op.items():
                if isinstance(field, Value):
                    value, field = field, self.buffers[field.number]
                    if last_use[value.number] == index and value.number not in kept:
                        free[value.size, value.number in records].append(field)
                if isinstance(field, Tensor):
                    memory.append(field.detach().contiguous())
                    field = memory[-1].data_ptr()
                instructions[name][index] = field or 0
        self.emitted, self.records = [], {}  # their values point back here, which would keep the cache alive
        return Program(instructions, self.buffers[result.number].numpy()[:, : result.size], memory)


def _buffer(rows: int, stride: int) -> Tensor:
    """Rows that no step reaches take no memory. A kernel may read a group past the last."""
    return lazy_zeros(rows * stride + GROUP, torch.float32)[: rows * stride].view(rows, stride)
