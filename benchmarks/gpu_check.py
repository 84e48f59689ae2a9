"""Checks ds-finetune on one CUDA card, without a network or an installed copy of the package.

First parity with the fp64 reference in fp16 and bf16, recovery from running out of memory under a cap, --compile, and
pinned buffers that are not rounded up.
Then, with the estimator's predictions beside CUDA's counters:
the 774M and 1.5B shapes under ZeRO-2 and ZeRO-3 with offload; the planner's choice under caps of 6, 11 and 16 GiB;
and its choice for one rank of 2, 4 and 8. The 1.5B shape needs about 40 GiB of host memory.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

import ds_finetune  # noqa: E402
from benchmarks import parity, trials  # noqa: E402
from benchmarks.one_launch import run_all  # noqa: E402
from benchmarks.synthetic import write_random_model  # noqa: E402
from ds_finetune.planning.gpus import detect_gpus  # noqa: E402
from ds_finetune.planning.host import usable_cores  # noqa: E402
from ds_finetune.runs.files import read_lines  # noqa: E402
from ds_finetune.runs.folder import RunFolder  # noqa: E402
from ds_finetune.runs.record import installed_versions  # noqa: E402

Checks = dict[str, Callable[[], dict]]


def check_parity(scratch: Path, precisions: list[str]) -> dict:
    cases = parity.measure(scratch, [1], precisions)
    return {"passed": all(case["passed"] for case in cases), "cases": cases}


def check_compiled(scratch: Path, precision: str) -> dict:
    (scratch / "compiled").mkdir()
    problem = parity.Problem(scratch / "compiled")
    errors = problem.errors(*run_all([problem.compiled_config(precision)]))
    return {"passed": errors.within(parity.TOLERANCES[precision]), "errors": asdict(errors)}


def check_exact_pinning() -> dict:
    with mock.patch.dict(os.environ, PYTORCH_ALLOC_CONF="pinned_max_round_threshold_mb:64"):
        return trials.check("774M", zero_stage=2, offload="optimizer")


def check_recovery(scratch: Path, is_tiny: bool) -> dict:
    """Trains with a micro-batch that cannot fit under the cap. On the CPU no cap is enforced, so nothing fails."""
    (scratch / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 500)
    config = ds_finetune.RunConfig(
        model=write_random_model(scratch / "base", "tiny" if is_tiny else "124M"),
        train_file=scratch / "text.txt",
        output_dir=scratch / "recovery",
        cache_dir=scratch / "cache",
        gpus=1,
        gpu_memory="5GiB",
        ignore_estimate=True,
        max_steps=2,
        global_batch_size=16,
        micro_batch_size=16,
        activation_checkpointing="none",
    )
    folder = RunFolder(ds_finetune.train(config).output_dir)
    restarts = [event["message"] for event in read_lines(folder.events_file) if event["kind"] == "restart"]
    return {"passed": is_tiny or any("out of memory" in message for message in restarts), "restarts": restarts}


def timed_checks(is_tiny: bool) -> Checks:
    return {
        f"{shape} ZeRO-{stage}": partial(trials.check, shape, zero_stage=stage, offload="optimizer")
        for shape in (["tiny"] if is_tiny else ["774M", "1.5B"])
        for stage in (2, 3)
    }


def memory_checks(is_tiny: bool) -> Checks:
    """The global batches are small, since two rounds show all that more would."""
    capped = [("tiny", 6)] if is_tiny else [("1.5B", 6), ("774M", 11), ("1.5B", 16)]
    sharded = [("tiny", 4)] if is_tiny else [("1.5B", 2), ("774M", 4), ("1.5B", 8)]
    checks: Checks = {}
    for shape, gib in capped:
        checks[f"{shape} under {gib} GiB"] = partial(trials.check, shape, gpu_memory=f"{gib}GiB", global_batch_size=4)
    for shape, num_ranks in sharded:
        checks[f"{shape} as one of {num_ranks}"] = partial(
            trials.check, shape, num_ranks, gpu_memory="16GiB", global_batch_size=4 * num_ranks
        )
    return checks


def attempt(check: Callable[[], dict]) -> dict:
    """A check that fails, as by running out of memory, is a result too."""
    started = time.monotonic()
    try:
        result = check()
    except Exception as error:
        result = {"passed": False, "error": str(error)}
    return result | {"seconds": round(time.monotonic() - started, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="run the same code on the CPU, with a tiny shape")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose name holds this")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    options = parser.parse_args()
    if options.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gpu = next(iter(detect_gpus()), None)
    if not gpu and not options.tiny:
        parser.error("no CUDA card was found; --tiny runs on the CPU")

    precisions = ["fp16"] if gpu and gpu.compute_capability < (8, 0) else ["fp16", "bf16"]
    results: dict[str, dict] = {}
    report = {"device": gpu.name if gpu else "CPU", "num_cores": usable_cores(), "versions": installed_versions()}
    with tempfile.TemporaryDirectory() as scratch:
        checks = {"parity": partial(check_parity, Path(scratch), precisions)}
        checks["recovery"] = partial(check_recovery, Path(scratch), options.tiny)
        if gpu:
            checks["compiled"] = partial(check_compiled, Path(scratch), precisions[-1])
            checks["exact pinning"] = check_exact_pinning
        for name, check in (checks | timed_checks(options.tiny) | memory_checks(options.tiny)).items():
            if options.only in name:
                result = results[name] = attempt(check)
                print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s", file=sys.stderr)
                # After each check, so that a time limit loses only the one in progress.
                options.output.write_text(json.dumps(report | {"checks": results}, indent=2) + "\n")
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
