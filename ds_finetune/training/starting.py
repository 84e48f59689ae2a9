"""Gives the engine its first values. Only the first rank reads, and it holds one tensor at a time."""

import zlib

import torch
from torch import Tensor

from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Engine
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.saving import load_checkpoint
from ds_finetune.weights.pretrained import PretrainedWeights


def load_weights(engine: Engine, folder: RunFolder, record: RunRecord, ranks: Ranks) -> None:
    state, step = engine.state, record.start.step
    names = [name for name in state.shapes if not step or name not in state.trained_names]
    pretrained = PretrainedWeights(record.model, record.start.weight_files) if names and ranks.is_first else None
    for name in names:
        value = None
        if pretrained:
            is_added = name not in pretrained.shapes
            value = _added_value(name, state.shapes[name], record.settings.seed) if is_added else pretrained.read(name)
        state.set(name, value)
    if step:
        load_checkpoint(engine, folder.checkpoints.at(step), ranks)


def _added_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """LoRA starts as in peft: a random way down, and no way up. So the model starts as it was."""
    if ".lora_A." not in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
