"""Writes the trained model as a transformers folder, and proves that stock transformers loads it."""

import json
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_finetune.errors import TrainingError
from ds_finetune.planning.memory.terms import FP32_BYTES
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.shards import ShardedWeights


def write_weights(weights: ShardedWeights, folder: Path, ranks: Ranks) -> dict[str, int]:
    """All ranks gather each tensor in turn, and the first writes it. Returns that rank's checksums."""
    if not ranks.is_first:
        for name in weights.shapes:
            weights.get(name)
        return {}
    checksums = {}
    partial_file = folder / "model.safetensors.partial"
    # Written by hand, because the safetensors library wants all tensors in memory at once.
    with partial_file.open("wb") as file:
        _write_header(file, weights.shapes)
        for name in weights.shapes:
            content = _bytes_of(weights.get(name))
            checksums[name] = zlib.crc32(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial_file.replace(folder / "model.safetensors")
    return checksums


def reload_checked(folder: Path, checksums: dict[str, int]) -> tuple[Any, Any]:
    """Loads the export as a user would. Returns the model and the tokenizer."""
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    problems = [f"{kind.replace('_', ' ')}: {sorted(found)}" for kind, found in loading.items() if found]
    reloaded = {name: zlib.crc32(_bytes_of(parameter)) for name, parameter in model.named_parameters()}
    if reloaded != checksums:
        problems.append("its weights are not the ones that were trained")
    if len(tokenizer) > model.config.vocab_size or tokenizer.eos_token_id != model.config.eos_token_id:
        problems.append("its tokenizer does not match it")
    if problems:
        raise TrainingError(
            f"The exported model failed its check: {'; '.join(problems)}.\n"
            f"It is kept in {folder}. Check the disk, and report this if the disk is sound."
        )
    with torch.no_grad():
        is_finite = model(torch.tensor([[tokenizer.bos_token_id]])).logits.isfinite().all()
    if not is_finite:
        (folder / "model.safetensors").unlink()
        raise TrainingError(
            "The trained model's predictions are not finite, so it was not kept.\nLower --learning-rate."
        )
    return model, tokenizer


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().numpy().data


def _write_header(file: BinaryIO, shapes: dict[str, torch.Size]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset_bytes = 0
    for name, shape in shapes.items():
        end_bytes = offset_bytes + FP32_BYTES * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [offset_bytes, end_bytes]}
        offset_bytes = end_bytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # so that the tensors are aligned when the file is mapped
    file.write(struct.pack("<Q", len(encoded)) + encoded)
