"""safetensors files.

The library reads them. Its writer needs all the tensors at once, and makes a file that only its owner may read.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tutelage.errors import UserError
from tutelage.formats.files import atomic_write

CACHE_LINE = 64
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int8: "I8"}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Tensors that fill whole cache lines come first, so that they are aligned: SIMD loads across lines are slow."""
    order = sorted(tensors, key=lambda name: (-math.gcd(tensors[name].nbytes, CACHE_LINE), tensors[name].itemsize))
    outline = {name: (tensors[name].shape, tensors[name].dtype) for name in order}
    write_one_by_one(path, outline, (tensors[name] for name in order), **metadata)


def write_one_by_one(
    path: Path, outline: Mapping[str, tuple[Sequence[int], torch.dtype]], tensors: Iterable[Tensor], **metadata: str
) -> None:
    """`outline` gives each name's shape and type, so `tensors` can be a generator, in the same order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, (shape, dtype) in outline.items():
        offsets = [end, end := end + dtype.itemsize * math.prod(shape)]
        header[name] = {"dtype": _TYPES[dtype], "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % CACHE_LINE)
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for (_, dtype), tensor in zip(outline.values(), tensors, strict=True):
            for part in tensor.detach().flatten().split(2**24):  # a table of embeddings may have gigabytes
                file.write(part.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)


@contextmanager
def open_tensors(path: Path, *, mapped: bool = False, cure: str = "Download or copy it again") -> Iterator[Any]:
    """A safetensors file, read a tensor at a time: a memory map would keep the whole file resident beside the model.

    `mapped` is for tensors that are used just as they are stored.
    """
    try:
        with safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). {cure}.") from None
