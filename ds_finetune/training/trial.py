"""A short run of the real engine on random weights and tokens, to measure a plan without a model or data."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from ds_finetune.data.batches import Batches
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import SPAN_DTYPE
from ds_finetune.models.tuning import Tuning
from ds_finetune.runs.measurement import Trial
from ds_finetune.training.engine import Engine, Update
from ds_finetune.training.host import return_freed_memory
from ds_finetune.training.ranks import Ranks


def run_trial(
    trial: Trial, ranks: Ranks, phase: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> list[Update]:
    """Goes through all that a run does with its engine. `phase` is entered around each part."""
    settings, plan = trial.settings, trial.plan
    with phase("start-up"):
        engine = Engine(trial.model, Tuning.of(settings, trial.shape), settings, plan, trial.deepspeed_config, ranks)
    try:
        with phase("loading"):
            for name, shape in engine.state.shapes.items():
                engine.state.set(name, _initial_value(name, shape) if ranks.is_first else None)
            return_freed_memory()  # DeepSpeed's start-up leaves tensors in reference cycles
        batches = Batches(_random_rows(trial, settings.global_batch_size), settings.global_batch_size, settings.seed)
        with phase("updates"):
            steps = range(1, trial.num_updates + 1)
            updates = [engine.update(batches.at(step), step, settings.learning_rate) for step in steps]
        with phase("evaluation"):
            engine.evaluate(_random_rows(trial, plan.micro_batch_size * ranks.count))
        with phase("export"):
            for name in engine.state.trained_names:
                engine.state.get(name)
    finally:
        engine.close()
    return updates


def _initial_value(name: str, shape: torch.Size) -> torch.Tensor:
    is_norm_gain = ".ln_" in name and name.endswith("weight")
    return torch.empty(shape).uniform_(is_norm_gain - 0.03, is_norm_gain + 0.03)


def _random_rows(trial: Trial, num_rows: int) -> Rows:
    """Each row holds two documents and is all targets, which is the most that real data can ask."""
    sizes = np.tile([trial.block_size - 1, 1], num_rows)
    spans = np.zeros(len(sizes), SPAN_DTYPE)
    spans["stop"] = np.cumsum(sizes)
    spans["start"] = spans["stop"] - sizes
    tokens = np.random.default_rng(0).integers(trial.shape.vocab_size, size=sizes.sum() + 1, dtype=np.int32)
    return Rows([tokens], spans, trial.block_size)
