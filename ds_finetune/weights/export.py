"""Writes the trained model as a transformers folder, and proves that stock transformers loads it."""

import json
import shutil
import zlib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_finetune.errors import TrainingError
from ds_finetune.runs.record import ModelRecord
from ds_finetune.weights.merging import MergedWeights
from ds_finetune.weights.tensor_files import TensorWriter, bytes_of

Checksums = dict[str, int]  # by parameter name


def write_model(
    folder: Path,
    model: ModelRecord,
    tokenizer_folder: Path,
    weights: MergedWeights,
    card: str,
    dtype: torch.dtype = torch.float32,
) -> Checksums:
    """Holds one tensor at a time."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(tokenizer_folder, folder, copy_function=shutil.copyfile)
    config = model.config | {"dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    writer, checksums = TensorWriter(folder / "model.safetensors", weights.shapes, dtype), {}
    for name, tensor in zip(weights.shapes, weights, strict=True):
        stored = tensor.to("cpu", dtype)
        checksums[name] = zlib.crc32(bytes_of(stored))
        writer.add(stored)
    writer.finish()
    (folder / "README.md").write_text(card, encoding="utf-8")
    if model.tuning.lora_rank:
        weights.write_adapter(folder / "adapter")
    return checksums


def reload_checked(folder: Path, checksums: Checksums) -> None:
    """Loads the export as a user would."""
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    problems = [f"{kind.replace('_', ' ')}: {sorted(found)}" for kind, found in loading.items() if found]
    reloaded = {name: zlib.crc32(bytes_of(parameter)) for name, parameter in model.named_parameters()}
    if reloaded != checksums:
        problems.append("its weights are not the ones that were trained")
    if len(tokenizer) > model.config.vocab_size or tokenizer.eos_token_id != model.config.eos_token_id:
        problems.append("its tokenizer does not match it")
    if problems:
        raise TrainingError(
            f"The exported model failed its check: {'; '.join(problems)}.\n"
            "Check the disk, and go on with `ds-finetune resume`. Report this if the disk is sound."
        )
    with torch.no_grad():
        is_finite = model(torch.tensor([[tokenizer.bos_token_id]])).logits.isfinite().all()
    if not is_finite:
        (folder / "model.safetensors").unlink()
        raise TrainingError(
            "The trained model's predictions are not finite, so it was not kept.\nLower --learning-rate."
        )
