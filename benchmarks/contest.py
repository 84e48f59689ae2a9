"""Runs one job through ds-finetune or the baseline, and measures both from outside in the same way."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from benchmarks.host_memory import resident_bytes
from benchmarks.one_launch import ROOT
from ds_finetune.runs.files import read_lines
from ds_finetune.units import GIB

SAMPLE_SECONDS = 0.05
STOCK_SHARDINGS = (
    (1, "none"),
    (2, "none"),
    (3, "none"),
    (1, "optimizer"),
    (2, "optimizer"),
    (3, "optimizer"),
    (3, "all"),
)


class Job(BaseModel):
    model: str
    file: Path  # text, or JSONL with a "text" field
    block_size: int
    batch_size: int  # rows
    stock_batch_size: int  # rows, or records
    precision: str
    dropout: float = 0.1
    seed: int = 0
    cap_bytes: int | None = None
    tensor_cap_bytes: int | None = None  # what the cap leaves beside the CUDA context and NCCL


class StockPlan(BaseModel):
    zero_stage: int
    offload: str
    micro_batch_size: int
    recomputes: bool = False


class RanOutOfMemory(Exception):
    pass


def our_command(job: Job, flags: list[str], folder: Path, num_steps: int) -> list[str]:
    settings = {
        "model": job.model,
        "train-file": job.file,
        "block-size": job.block_size,
        "global-batch-size": job.batch_size,
        "precision": job.precision,
        "dropout": job.dropout,
        "seed": job.seed,
        "gpus": 1,
        "validation-fraction": 0,
        "max-steps": num_steps,
        "output-dir": folder,
    } | ({"gpu-memory": job.cap_bytes} if job.cap_bytes else {})
    given = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "ds_finetune", "train", *given, *flags]


def stock_command(job: Job, plan: StockPlan, folder: Path, num_steps: int, *, saves: bool = True) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [job.model_dump_json(), plan.model_dump_json(), str(folder), str(num_steps), "save" * saves or "no"]
    return [*launcher, "--nproc-per-node=1", "-m", "benchmarks.baseline", *arguments]


def measure(command: list[str], folder: Path, caches: Path, builds: Path) -> dict[str, float]:
    """The first update of the command is left out of the speed, and the time between updates counts."""
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "XDG_CACHE_HOME": str(caches),
        "HF_DATASETS_CACHE": str(caches / "datasets"),
        "TORCH_EXTENSIONS_DIR": str(builds),
    }
    log_file, started, peak_bytes = folder.with_suffix(".log"), time.time(), 0
    with log_file.open("w") as log:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
    family, listed_at = [process], 0.0
    while process.poll() is None:
        if time.time() - listed_at > 1:  # listing takes time from the run
            with suppress(psutil.Error):
                family, listed_at = [process, *process.children(recursive=True)], time.time()
        peak_bytes = max(peak_bytes, resident_bytes(family))
        time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        output = log_file.read_text(errors="replace")
        raise (RanOutOfMemory if "out of memory" in output else RuntimeError)(output[-4000:])

    first, *later = updates = [line for line in read_lines(folder / "metrics.jsonl") if line.get("time", 0) > started]
    figures = {"first_update_seconds": first["time"] - started, "host_gib": peak_bytes / GIB}
    if later:
        figures["tokens_per_second"] = sum(line["tokens"] for line in later) / (later[-1]["time"] - first["time"])
    if later and later[-1].get("mfu"):
        figures["mfu"] = sum(line["mfu"] for line in later) / len(later)
    if updates[-1]["gpu_memory_bytes"]:
        figures["gpu_gib"] = updates[-1]["gpu_memory_bytes"] / GIB
    if saves := [event["time"] for event in read_lines(folder / "events.jsonl") if event["kind"] == "save"]:
        figures["save_seconds"] = saves[-1] - updates[-1]["time"]
    return figures


def best_stock_plan(batch_size: int, speed_of: Callable[[StockPlan], float]) -> StockPlan:
    """The fastest of each stage and offload, with and without checkpointing, at each micro-batch that fits."""
    speeds: list[tuple[float, StockPlan]] = []
    for stage, offload in STOCK_SHARDINGS:
        sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
        for recomputes in (False, True):  # which pays only with a larger micro-batch
            with suppress(RanOutOfMemory):
                while sizes:
                    plan = StockPlan(
                        zero_stage=stage, offload=offload, micro_batch_size=sizes[0], recomputes=recomputes
                    )
                    speeds.append((speed_of(plan), plan))
                    del sizes[0]
    if not speeds:
        raise RanOutOfMemory("No plan of the baseline fits.")
    return max(speeds, key=lambda found: found[0])[1]
