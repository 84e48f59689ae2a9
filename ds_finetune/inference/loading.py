"""A model to use, from a run, a checkpoint, a model folder or the hub."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import Tensor

from ds_finetune.errors import InputError
from ds_finetune.models.base import Pretrained
from ds_finetune.models.files import ModelFiles
from ds_finetune.models.outline import Outline
from ds_finetune.models.tuning import FORMAT_FILE, KNOWN_SEQUENCES_FILE, DataFormat
from ds_finetune.models.vocabulary import SEPARATOR_TOKEN, Vocabulary
from ds_finetune.runs.checkpoint import MANIFEST_NAME
from ds_finetune.runs.files import refuse_newer_format
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import ModelRecord
from ds_finetune.weights.checkpoint_export import SoundCheckpoint
from ds_finetune.weights.gpt2 import empty_gpt2
from ds_finetune.weights.pretrained import PretrainedWeights

LARGEST_BATCH = 32


@dataclass(frozen=True)
class FoundModel:
    """All but the weights, so that a request can be checked before they load."""

    outline: Outline
    vocabulary: Vocabulary
    data_format: DataFormat
    known_sequences: NDArray[np.uint64] | None  # the hashes of the proteins that it was trained on
    tensors: Callable[[ModelRecord], Iterable[Tensor]]
    notes: list[str]

    @classmethod
    def find(cls, name: str) -> Self:
        path = Path(name).expanduser()
        run = RunFolder(path)
        is_unfinished_run = run.holds_a_run() and not (path / "model.safetensors").exists()
        if is_unfinished_run and not run.checkpoints.all():
            raise InputError(f"The run in {path} has no model and no checkpoint yet.\nWait for one, or resume it.")
        if not is_unfinished_run and not (path / MANIFEST_NAME).exists():
            model = Pretrained.open(name)

            def tensors(record: ModelRecord) -> Iterable[Tensor]:
                return map(PretrainedWeights(record, model.files.weight_files()).read, record.shape.parameter_shapes())

            return cls(model.outline, model.vocabulary, *_read_format(model.files, model.vocabulary), tensors, [])
        checkpoint = SoundCheckpoint.open(path)
        record = checkpoint.manifest.model
        with tempfile.TemporaryDirectory() as scratch:
            files = ModelFiles(str(checkpoint.tokenizer_folder(Path(scratch)).absolute()))
            vocabulary = Vocabulary.open(files, record.config)
            outline = Outline(name, record.config, vocabulary.is_for_proteins)
            notes = [f"The run has not finished, so this is its step {checkpoint.manifest.step:,}."] * is_unfinished_run
            return cls(outline, vocabulary, *_read_format(files, vocabulary), lambda _: checkpoint.weights(), notes)

    def with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        return replace(self, vocabulary=vocabulary)

    @torch.no_grad()
    def load(self) -> Any:
        """On a GPU if there is one, in 16 bits if that is what it takes to fit."""
        shape = self.outline.shape
        config = self.outline.config | {"vocab_size": max(shape.vocab_size, self.vocabulary.size)}
        record = ModelRecord(name=self.outline.name, config=config, num_pretrained_tokens=shape.vocab_size)
        device, dtype = torch.device("cpu"), torch.float32
        if torch.cuda.is_available():
            free_bytes = torch.cuda.mem_get_info()[0]
            if free_bytes > 3 * shape.num_parameters:
                device = torch.device("cuda")
                dtype = torch.float32 if free_bytes > 8 * shape.num_parameters else torch.float16
        model = empty_gpt2(config).to(device, dtype).eval()
        parameters = dict(model.named_parameters())
        # A checkpoint's embedding lacks the row of a token that is added only now, which starts as in training.
        for name, tensor in zip(record.shape.parameter_shapes(), self.tensors(record), strict=True):
            parameters[name][: len(tensor)] = tensor
            if len(tensor) < len(parameters[name]):
                parameters[name][len(tensor) :] = tensor.mean(0)
        return model


def batch_size_for(model: Any, num_positions: int) -> int:
    """As many samples as half of the free memory has room for."""
    free_bytes = torch.cuda.mem_get_info()[0] if model.device.type == "cuda" else psutil.virtual_memory().available
    cache_bytes = 2 * model.config.n_layer * model.config.n_embd * num_positions * model.dtype.itemsize
    return int(max(1, min(LARGEST_BATCH, free_bytes // 2 // cache_bytes)))


def _read_format(files: ModelFiles, vocabulary: Vocabulary) -> tuple[DataFormat, NDArray[np.uint64] | None]:
    """A model that was not trained here is judged by its tokenizer."""
    stored = files.read_json(FORMAT_FILE)
    if stored is None:
        has_separator = vocabulary.special_id(SEPARATOR_TOKEN) is not None
        return DataFormat(kind="proteins" if vocabulary.is_for_proteins else "pairs" if has_separator else "text"), None
    refuse_newer_format(stored, DataFormat().format_version, f"{files.name}/{FORMAT_FILE}")
    try:
        data_format = DataFormat.model_validate(stored)
    except ValidationError:
        raise InputError(f"{files.name}/{FORMAT_FILE} is damaged.\nRestore it, or delete it.") from None
    known = files.find(KNOWN_SEQUENCES_FILE) if data_format.kind == "proteins" else None
    return data_format, np.fromfile(known, "<u8") if known else None
