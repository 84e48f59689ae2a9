"""ds-finetune beside stock Trainer with DeepSpeed. Runs alternate, and each figure is a median with its range.

    python -m benchmarks.side_by_side           # on the CPU: distilgpt2 on the data in DS_FINETUNE_DATA
    python -m benchmarks.side_by_side --cuda    # on a card: random weights of 774M and 1.5B, without a network

It needs an idle machine, and g++ for the baseline. It exits 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import contest
from benchmarks.contest import Job, StockPlan
from benchmarks.gpu_check import attempt
from benchmarks.one_launch import ROOT
from benchmarks.synthetic import write_random_model
from ds_finetune.planning.gpus import detect_gpus
from ds_finetune.planning.memory.overheads import CUDA_CONTEXT_BYTES, NCCL_ALONE_BYTES
from ds_finetune.planning.request import usable_precisions
from ds_finetune.runs.record import installed_versions
from ds_finetune.units import GIB

NUM_ROUNDS, NUM_STEPS = 5, 8
Case = Callable[[], dict]


def compare(job: Job, flags: list[str], plan: StockPlan | None, scratch: Path, *, starts_cold: bool) -> dict:
    """With no plan, only ds-finetune runs. A cold round has empty build caches, and is also resumed."""
    rounds: dict[str, list[dict]] = {"ours": [], "stock": []} if plan else {"ours": []}
    for number in range(NUM_ROUNDS):
        seeded = job.model_copy(update={"seed": number})
        commands = {
            "ours": partial(contest.our_command, seeded, flags),
            "stock": partial(contest.stock_command, seeded, plan),
        }
        for side in sorted(rounds, reverse=bool(number % 2)):
            folder, caches, builds = (scratch / name for name in ("run", "caches", f"builds-{side}"))
            for stale in (folder, caches, *[builds] * starts_cold):
                shutil.rmtree(stale, ignore_errors=True)
            figures = contest.measure(commands[side](folder, NUM_STEPS), folder, caches, builds)
            if starts_cold:
                resumed = contest.measure(commands[side](folder, NUM_STEPS + 1), folder, caches, builds)
                figures["resume_seconds"] = resumed["first_update_seconds"]
            rounds[side].append(figures)
            print(side, json.dumps(figures), file=sys.stderr)
    result: dict = {
        side: {name: _spread([each[name] for each in runs]) for name in runs[0]} for side, runs in rounds.items()
    }
    if plan:
        ours, stock = result["ours"], result["stock"]
        result["ratios"] = {name: round(ours[name]["median"] / stock[name]["median"], 3) for name in stock}
        result["stock_plan"] = plan.model_dump()
    return result


def _spread(values: list[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 3) for name, value in figures.items()}


def cpu_cases(scratch: Path) -> Iterator[tuple[str, Case]]:
    data = Path(os.environ["DS_FINETUNE_DATA"])
    pairs = map(json.loads, (data / "gsm8k_test.jsonl").read_text().splitlines())
    lines = (json.dumps({"text": f"{pair['question']}\n{pair['answer']}"}) + "\n" for pair in pairs)
    (scratch / "records.jsonl").write_text("".join(lines))
    flags = ["--zero-stage=2", "--offload=optimizer", "--micro-batch-size=2", "--activation-checkpointing=none"]

    def run(file: Path, stock_batch_size: int, *, starts_cold: bool) -> dict:
        settings = {"block_size": 512, "batch_size": 2, "stock_batch_size": stock_batch_size, "precision": "fp32"}
        job = Job(model="distilbert/distilgpt2", file=file, **settings)
        plan = StockPlan(zero_stage=2, offload="optimizer", micro_batch_size=stock_batch_size)
        return compare(job, flags, plan, scratch, starts_cold=starts_cold)

    def text() -> dict:
        ratios = (result := run(data / "shakespeare.txt", 2, starts_cold=True))["ratios"]
        is_met = ratios["tokens_per_second"] >= 1.15 and ratios["host_gib"] <= 0.85
        return result | {"passed": is_met and ratios["first_update_seconds"] <= 0.25}

    def records() -> dict:
        result = run(scratch / "records.jsonl", 8, starts_cold=False)
        return result | {"passed": result["ratios"]["tokens_per_second"] >= 1.7}

    yield from (("text", text), ("records", records))


def cuda_cases(scratch: Path, precision: str) -> Iterator[tuple[str, Case]]:
    (scratch / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 5000)

    def job_of(shape: str, cap_gib: int | None) -> Job:
        if not (scratch / shape).exists():
            write_random_model(scratch / shape, shape)
        job = Job(
            model=str(scratch / shape),
            file=scratch / "text.txt",
            block_size=1024,
            batch_size=8,
            stock_batch_size=8,
            precision=precision,
        )
        if cap_gib:
            job.cap_bytes = cap_gib * GIB
            job.tensor_cap_bytes = job.cap_bytes - CUDA_CONTEXT_BYTES - NCCL_ALONE_BYTES
        return job

    def capped(shape: str, cap_gib: int) -> dict:
        job, folder = job_of(shape, cap_gib), scratch / "search"

        def speed_of(plan: StockPlan) -> float:
            command = contest.stock_command(job, plan, folder, 3, saves=False)
            return contest.measure(command, folder, scratch / "caches", scratch / "builds-stock")["tokens_per_second"]

        result = compare(job, [], contest.best_stock_plan(job.stock_batch_size, speed_of), scratch, starts_cold=True)
        return result | {"passed": result["ratios"]["tokens_per_second"] >= 1.5}

    def alone(shape: str, cap_gib: int | None, least_mfu: float, *flags: str) -> dict:
        result = compare(job_of(shape, cap_gib), [*flags, "--max-restarts=0"], None, scratch, starts_cold=False)
        return result | {"passed": result["ours"]["mfu"]["median"] >= least_mfu}

    for shape in ("774M", "1.5B"):
        yield f"{shape} uncapped", partial(alone, shape, None, 0.4)
    yield "774M compiled", partial(alone, "774M", None, 0.4, "--compile")
    yield "1.5B under 4 GiB", partial(alone, "1.5B", 4, 0)
    for shape in ("774M", "1.5B"):
        for cap_gib in (11, 16):
            yield f"{shape} under {cap_gib} GiB", partial(capped, shape, cap_gib)


def matrix_gflops(device: str, precision: str) -> int:
    """In a process of its own, so that this one holds no GPU memory."""
    code = (
        "import torch; from ds_finetune.training.meters import measure_flops_per_second as measure; "
        "from ds_finetune.weights.tensor_files import DTYPES; "
        f"print(measure(torch.device('{device}'), DTYPES['{precision}'], {8192 if device == 'cuda' else 2048}, 5))"
    )
    return round(float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split()[-1]) / 1e9)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name holds this")
    parser.add_argument("--output", type=Path, default=Path("side_by_side.json"), help="default: %(default)s")
    options = parser.parse_args()
    if not options.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpu = next(iter(detect_gpus()), None)
    if options.cuda and not gpu:
        parser.error("no CUDA card was found")
    if not gpu and "DS_FINETUNE_DATA" not in os.environ:
        parser.error("DS_FINETUNE_DATA must name the folder that docs/development.md describes")

    precision, results = usable_precisions(gpu and gpu.card)[0], {}
    report = {"device": gpu.name if gpu else "CPU", "versions": installed_versions(), "cases": results}
    report["matrix_gflops"] = matrix_gflops("cuda" if gpu else "cpu", precision)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cuda_cases(Path(scratch), precision) if gpu else cpu_cases(Path(scratch)):
            if options.only in name:
                results[name] = attempt(case)
                options.output.write_text(json.dumps(report, indent=2) + "\n")
    if not results:
        parser.error(f"no case has {options.only!r} in its name")
    print(json.dumps(report, indent=2))
    return not all(result["passed"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
