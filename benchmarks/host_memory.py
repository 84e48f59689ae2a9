"""Peak host memory of whole runs on the CPU, from start to exit, beside the estimator's prediction.

    python -m benchmarks.host_memory [CASE ...]

The 774M case needs 22 GiB of RAM and 35 GiB of disk, and is also resumed. Run it on an idle machine.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
LIMIT_GIB, ERROR_LIMIT = 21, 0.10
SAMPLE_SECONDS = 0.02
OUR_LAUNCHER = [BIN / "ds-finetune", "train"]
DEEPSPEED = [BIN / "deepspeed", "--num_gpus", 2, ROOT / "launch/train.py"]
# Each name starts with its shape.
CASES = {
    "124M": [*OUR_LAUNCHER, "--block-size", 512, "--global-batch-size", 2],
    "124M-zero2": [*DEEPSPEED, "--ds", ROOT / "ds_configs/zero2.json", "--block-size", 128, "--global-batch-size", 4],
    "355M": [*OUR_LAUNCHER, "--gpus", 2, "--zero-stage", 2, "--block-size", 64, "--global-batch-size", 2],
    "1.5B-lora": [*OUR_LAUNCHER, "--lora-rank", 16, "--block-size", 128, "--global-batch-size", 1],
    "774M": [*DEEPSPEED, "--ds", ROOT / "ds_configs/zero3.json", "--block-size", 64, "--global-batch-size", 2],
}


def write_model(folder: Path, shape: str) -> None:
    from benchmarks.synthetic import write_random_model  # here, so that this process stays small

    write_random_model(folder, shape)


def resident_bytes(processes: list[psutil.Process]) -> int:
    """Counts shared libraries once for each process, and mapped files too, so it errs on the high side."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def measure(command: list[str], run_folder: Path) -> dict:
    launcher = psutil.Popen(command, stdout=sys.stderr)
    peaks_bytes: dict[str, int] = {}
    started = time.monotonic()
    while launcher.poll() is None:
        activity = "Starting"
        with suppress(OSError):
            record = json.loads((run_folder / "run.json").read_text())
            activity = record["activity"] or {"running": "Training"}.get(record["state"], "Exiting")
        with suppress(psutil.Error):
            used_bytes = resident_bytes([launcher, *launcher.children(recursive=True)])
            peaks_bytes[activity] = max(peaks_bytes.get(activity, 0), used_bytes)
        time.sleep(SAMPLE_SECONDS)
    if launcher.returncode:
        raise subprocess.CalledProcessError(launcher.returncode, command)
    predicted_bytes = json.loads((run_folder / "run.json").read_text())["estimate"]["host"]["required_bytes"]
    return {
        "peak_gib": round(max(peaks_bytes.values()) / 2**30, 2),
        "predicted_gib": round(predicted_bytes / 2**30, 2),
        "error": round(predicted_bytes / max(peaks_bytes.values()) - 1, 4),
        "peak_gib_by_activity": {activity: round(peak / 2**30, 2) for activity, peak in peaks_bytes.items()},
        "seconds": round(time.monotonic() - started),
    }


def is_within_limits(result: dict) -> bool:
    """Saving, resuming and exporting may each add a tenth to the peak of the updates."""
    return (
        result["peak_gib"] <= min(LIMIT_GIB, 1.1 * result["peak_gib_by_activity"]["Training"])
        and 0 <= result["error"] <= ERROR_LIMIT
        and ("resumed" not in result or is_within_limits(result["resumed"]))
    )


def run_case(name: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        scratch, shape = Path(folder), name.partition("-")[0]
        writer = multiprocessing.get_context("spawn").Process(target=write_model, args=(scratch / "model", shape))
        writer.start()
        writer.join()
        (scratch / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 48)
        command = [
            *(*CASES[name], "--model", scratch / "model", "--train-file", scratch / "text.txt", "--max-steps", 3),
            *("--cache-dir", scratch / "cache", "--output-dir", scratch / "run"),
        ]
        result = measure([str(part) for part in command], scratch / "run")
        if name == "774M":
            result["resumed"] = measure([*map(str, command), "--max-steps=4"], scratch / "run")
        return result


def main() -> int:
    results = {name: run_case(name) for name in sys.argv[1:] or CASES}
    print(json.dumps(results, indent=2))
    return not all(map(is_within_limits, results.values()))


if __name__ == "__main__":
    sys.exit(main())
