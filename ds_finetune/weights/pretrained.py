"""Reads a pretrained model's weights, one tensor at a time."""

import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ds_finetune.errors import TrainingError
from ds_finetune.runs.record import ModelRecord
from ds_finetune.weights.tensor_files import TensorReader

TOKEN_MATRICES = ("transformer.wte.weight", "lm_head.weight")
_DOWNLOAD_AGAIN = "Copy or download the model again."


class PretrainedWeights:
    def __init__(self, model: ModelRecord, paths: Sequence[Path]) -> None:
        self._model = model
        self.shapes = model.shape.parameter_shapes()
        self._readers = _open_all(paths)

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        # The original GPT-2 files lack the prefix, and some keep a tied weight under the head's name alone.
        keys = [name, name.removeprefix("transformer.")]
        if name in TOKEN_MATRICES and self._model.shape.tied_head:
            keys.append("lm_head.weight")
        reader = next((self._readers[key] for key in keys if key in self._readers), None)
        if reader is None:
            raise TrainingError(f"The weights of {self._model.name} lack {name}.\n{_DOWNLOAD_AGAIN}")
        tensor = reader().float().contiguous()
        num_new_rows = shape[0] - self._model.num_pretrained_tokens if name in TOKEN_MATRICES else 0
        if tuple(tensor.shape) != (shape[0] - num_new_rows, *shape[1:]):
            raise TrainingError(
                f"In the weights of {self._model.name}, {name} has the shape {tuple(tensor.shape)}, "
                f"which is not what its config.json describes.\n{_DOWNLOAD_AGAIN}"
            )
        if num_new_rows:
            # A new token starts as the average one. A row of zeros would take most of GPT-2's probability.
            tensor = torch.cat([tensor, tensor.mean(0, keepdim=True).expand(num_new_rows, -1)])
        return tensor


def _open_all(paths: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                stored = TensorReader([path])
                readers |= {key: partial(stored.read, key) for key in stored.shapes}
            else:
                readers |= _open_pickle(path)
        except Exception as error:  # the two formats fail in a dozen ways
            raise TrainingError(
                f"{path} is damaged or is not a file of weights: {str(error).splitlines()[0]}\n{_DOWNLOAD_AGAIN}"
            ) from error
    return readers


def _open_pickle(path: Path) -> dict[str, Callable[[], Tensor]]:
    # Files from before torch 1.6 cannot be mapped, and are read whole.
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {key: partial(tensors.get, key) for key in tensors}
