"""Checks ds-finetune on one CUDA card, without a network or an installed copy of the package.

First parity with the fp64 reference in fp16 and bf16, then memory and speed of the 774M and 1.5B shapes under
ZeRO-2 and ZeRO-3 with offload. The 1.5B shape needs about 40 GiB of host memory.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import parity
from benchmarks.one_launch import launch
from ds_finetune.planning.hardware import detect_hardware
from ds_finetune.runs.record import installed_versions


def check_parity(scratch: Path, precisions: list[str]) -> dict:
    cases = parity.measure(scratch, [1], precisions)
    return {"passed": all(case["passed"] for case in cases), "cases": cases}


def check_shape(scratch: Path, shape: str, zero_stage: int) -> dict:
    result_file = scratch / f"{shape}-{zero_stage}.json"
    launch("benchmarks.throughput", [shape, zero_stage, result_file], num_ranks=1)
    return json.loads(result_file.read_text())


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
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    options = parser.parse_args()
    if options.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hardware = detect_hardware()
    if not hardware.gpus and not options.tiny:
        parser.error("no CUDA card was found; --tiny runs on the CPU")

    gpu = hardware.gpus[0] if hardware.gpus else None
    precisions = ["fp16"] if gpu and gpu.compute_capability < (8, 0) else ["fp16", "bf16"]
    results: dict[str, dict] = {}
    report = {
        "device": gpu.name if gpu else "CPU",
        "num_cores": hardware.num_cores,
        "versions": installed_versions(),
        "checks": results,
    }
    with tempfile.TemporaryDirectory() as scratch:
        checks = {"parity": partial(check_parity, Path(scratch), precisions)}
        for shape in ["tiny"] if options.tiny else ["774M", "1.5B"]:
            for stage in (2, 3):
                checks[f"{shape} ZeRO-{stage}"] = partial(check_shape, Path(scratch), shape, stage)
        for name, check in checks.items():
            result = results[name] = attempt(check)
            print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s", file=sys.stderr)
            # After each check, so that a time limit loses only the one in progress.
            options.output.write_text(json.dumps(report, indent=2) + "\n")
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
