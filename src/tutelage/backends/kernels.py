"""The operations of `ops`, as models call them: each runs its device's kernel, or plain torch if there is none.

The first argument may also be a tracer, with a method for each operation: `cpu.decode` records models that way.
"""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate

from torch import Tensor

from tutelage import ops
from tutelage.backends import BACKENDS


def _dispatched[**P, R](op: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    name = op.__name__

    @wraps(op)
    def dispatch(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if isinstance(x, Tensor):
            return getattr(BACKENDS[x.device.type], name, op)(x, *args, **kwargs)
        return getattr(x, name)(*args, **kwargs)

    return dispatch


embedding = _dispatched(ops.embedding)
linear = _dispatched(ops.linear)
matmul = _dispatched(ops.matmul)
bmm = _dispatched(ops.bmm)
norm = _dispatched(ops.norm)
sincos = _dispatched(ops.sincos)
rope = _dispatched(ops.rope)
activate = _dispatched(ops.activate)
softcap = _dispatched(ops.softcap)
softplus = _dispatched(ops.softplus)
select = _dispatched(ops.select)
concat = _dispatched(ops.concat)
per_head_linear = _dispatched(ops.per_head_linear)
multi_lora = _dispatched(ops.multi_lora)
route = _dispatched(ops.route)
permute = _dispatched(ops.permute)
grouped_linear = _dispatched(ops.grouped_linear)
unpermute = _dispatched(ops.unpermute)
quantize_into = _dispatched(ops.quantize_into)
