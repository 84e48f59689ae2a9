"""One rank that trains a shape with random weights on synthetic tokens, and writes its peaks and speed.

gpu_check.py starts it once for each case, so that each has peaks of its own.
"""

import json
import resource
import statistics
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.synthetic import gpt2_config
from ds_finetune import RunConfig
from ds_finetune.data.batches import Batches
from ds_finetune.data.packing import Rows
from ds_finetune.data.spans import SPAN_DTYPE
from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.ds_config import deepspeed_config
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import detect_hardware
from ds_finetune.planning.plan import choose_plan
from ds_finetune.training.host import configure_host
from ds_finetune.training.ranks import Ranks

# The first updates create Adam's moments, find the loss scale and record ZeRO-3's order of layers.
NUM_WARMUP_UPDATES = 2
NUM_TIMED_UPDATES = 3


def synthetic_rows(shape: ModelShape, num_rows: int) -> Rows:
    num_inputs = num_rows * shape.num_positions
    tokens = np.random.default_rng(0).integers(shape.vocab_size, size=num_inputs + 1, dtype=np.int32)
    spans = np.zeros(1, SPAN_DTYPE)
    spans["stop"] = num_inputs
    return Rows([tokens], spans, shape.num_positions)


def measure(shape_name: str, zero_stage: int) -> dict:
    model_config = gpt2_config(shape_name).to_dict()
    shape = ModelShape.from_config(model_config)
    settings = RunConfig(zero_stage=zero_stage, offload="optimizer", activation_checkpointing="all")
    plan = choose_plan(settings, DeepSpeedFile(), shape, shape.num_positions, detect_hardware().gpus[:1], 1)
    configure_host(plan, shape.num_parameters)
    from ds_finetune.training.engine import Engine

    ranks = Ranks.join(plan)
    engine = Engine(model_config, settings, plan, deepspeed_config(plan, shape, settings.max_grad_norm, {}), ranks)
    for name, size in engine.weights.shapes.items():
        is_norm_gain = ".ln_" in name and name.endswith("weight")
        engine.weights.set(name, 0.02 * torch.randn(size, device=ranks.device) + is_norm_gain)

    batches = Batches(synthetic_rows(shape, settings.global_batch_size), settings.global_batch_size, settings.seed)
    steps = range(1, NUM_WARMUP_UPDATES + NUM_TIMED_UPDATES + 1)
    updates = [engine.update(batches.at(step), step, settings.learning_rate) for step in steps]
    on_gpu = plan.device == "cuda"
    return {
        "passed": not any(update.skipped for update in updates) and updates[-1].loss < updates[0].loss,
        "plan": plan.model_dump(),
        "block_size": shape.num_positions,
        "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        "peak_gpu_reserved_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "tokens_per_second": statistics.median(u.tokens / u.seconds for u in updates[NUM_WARMUP_UPDATES:]),
        "losses": [update.loss for update in updates],
    }


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    torch.distributed.destroy_process_group()
