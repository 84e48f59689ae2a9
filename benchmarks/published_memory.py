"""Compares `estimate-memory --trainer transformers` with published GPU runs. No term was fitted to them.

    python -m benchmarks.published_memory

Each row of published_memory.jsonl names its source. In rows of quality B, the settings in `guessed` are inferred.
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ds_finetune import RunConfig
from ds_finetune.errors import Faults
from ds_finetune.models.outline import Outline
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.estimate import GpuBudget, gpu_budget
from ds_finetune.planning.hardware import find_hardware
from ds_finetune.planning.memory.moments import walk
from ds_finetune.planning.request import Request
from ds_finetune.planning.stock_job import StockJob
from ds_finetune.units import GIB

ROWS = [json.loads(line) for line in Path(__file__).with_suffix(".jsonl").read_text().splitlines()]
MEDIAN_LIMITS = {"A": 0.05, "B": 0.10}


@dataclass(frozen=True)
class Comparison:
    row: dict
    gpu: GpuBudget

    @property
    def error(self) -> float | None:
        return self.row["peak_gib"] and self.gpu.peak_allocated_bytes / GIB / self.row["peak_gib"] - 1

    @property
    def has_right_outcome(self) -> bool:
        return (self.row["outcome"] == "oom") == bool(self.gpu.missing_bytes)


def stock_job(row: dict) -> StockJob:
    if custom := re.fullmatch(r"gpt2-custom L(\d+) h(\d+) a(\d+)", row["model"]):
        sizes = dict(zip(("n_layer", "n_embd", "n_head"), map(int, custom.groups()), strict=True))
        model = Outline(row["model"], {"model_type": "gpt2", **sizes})
    else:
        model = Outline.find(row["model"])
    config = RunConfig(
        gpus=row["num_gpus"],
        gpu_memory=f"{row['gpu_gib']}GiB",
        block_size=row["seq_len"],
        zero_stage=row["zero_stage"],
        offload=row["offload"].replace("optimizer+params", "all"),
        precision=row["precision"][-4:],
        micro_batch_size=row["micro_batch"],
        activation_checkpointing="all" if row["activation_checkpointing"] else "none",
    )
    values = {f"zero_optimization.{key}": row[key] for key in ("reduce_bucket_size", "overlap_comm") if row[key]}
    ds_file = DeepSpeedFile(values | {"gradient_accumulation_steps": row["grad_accum"]})
    request = Request.of(config, ds_file, find_hardware(config, Faults(), to_run=False), model)
    return StockJob(request, row["attention"] == "eager", row["precision"].startswith("amp"))


def compare(row: dict) -> Comparison:
    stock = stock_job(row)
    if row["optimizer"] != "none":
        return Comparison(row, stock.estimate().gpu)
    # By their source, these runs have no optimizer, take the sum of the logits as their loss, and still hold the
    # last step's logits, keys and values.
    job = stock.job()
    (states,), passes = stock.parts(job)
    logits_bytes = job.value_bytes * job.num_tokens * job.shape.vocab_size
    cache_bytes = job.value_bytes * job.num_tokens * 2 * job.shape.width * job.shape.num_layers
    states = replace(
        states,
        device={"weights": states.device["weights"], "outputs": logits_bytes + cache_bytes},
    )
    moments = list(walk(job, states, replace(passes, loss=passes.loss | {"logits": logits_bytes})))
    return Comparison(row, gpu_budget(job, moments, stock.request.hardware))


def median_errors(comparisons: list[Comparison], key) -> dict[str, tuple[int, float]]:
    """(rows, median absolute error) for each group that has peaks."""
    groups = defaultdict(list)
    for comparison in comparisons:
        if comparison.error is not None:
            groups[key(comparison.row)].append(abs(comparison.error))
    return {name: (len(errors), statistics.median(errors)) for name, errors in groups.items()}


def main() -> int:
    comparisons = [compare(row) for row in ROWS]
    for each in comparisons:
        row, gpu = each.row, each.gpu
        peak = "" if each.error is None else f"peak {gpu.peak_allocated_bytes / GIB:.2f} GiB, {each.error:+.1%}"
        outcome = f"needs {gpu.required_bytes / GIB:.1f} of {row['gpu_gib']}, {row['outcome']}"
        print(f"{row['id']:32}{outcome:28}{'' if each.has_right_outcome else 'WRONG':6}{peak}")
    by_quality = median_errors(comparisons, lambda row: row["quality"])
    for name, (num_rows, error) in (median_errors(comparisons, lambda row: row["source"]) | by_quality).items():
        print(f"median error {error:5.1%} over {num_rows:2} rows: {name}")
    return any(error > MEDIAN_LIMITS[quality] for quality, (_, error) in by_quality.items())


if __name__ == "__main__":
    sys.exit(main())
