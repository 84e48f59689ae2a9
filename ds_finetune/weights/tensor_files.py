"""Safetensors files, one tensor at a time. The library's own writer wants them all in memory at once."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ds_finetune.runs.checkpoint import StoredFile

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_STORED_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class TensorWriter:
    """Takes the tensors in the order of `shapes`."""

    def __init__(self, path: Path, shapes: Mapping[str, Iterable[int]], dtype: torch.dtype = torch.float32) -> None:
        self._file = path.open("xb", buffering=0)
        self._digest = hashlib.sha256()
        self._write(memoryview(_header(shapes, dtype)))

    def add(self, tensor: Tensor) -> None:
        self._write(bytes_of(tensor))

    def finish(self) -> StoredFile:
        with self._file:
            os.fsync(self._file.fileno())
            return StoredFile(size_bytes=self._file.tell(), sha256=self._digest.hexdigest())

    def _write(self, content: memoryview) -> None:
        self._digest.update(content)
        while content:
            content = content[self._file.write(content) :]


class TensorReader:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self._paths[name], self.shapes[name] = path, file.get_slice(name).get_shape()

    def read(self, name: str) -> Tensor:
        # Opened for each tensor, so that the pages read so far do not stay mapped.
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _header(shapes: Mapping[str, Iterable[int]], dtype: torch.dtype) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset_bytes = 0
    for name, shape in shapes.items():
        end_bytes = offset_bytes + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _STORED_NAMES[dtype], "shape": list(shape), "data_offsets": [offset_bytes, end_bytes]}
        offset_bytes = end_bytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)  # so that the tensors are aligned when the file is mapped
    return struct.pack("<Q", len(encoded)) + encoded
