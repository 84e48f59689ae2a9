"""Peak host memory of a whole 774M run on 2 CPU ranks: ZeRO-3 with offload, 3 updates, export and check.

    python -m benchmarks.host_memory

It needs 22 GiB of RAM and 7 GiB of disk. Run it on an idle machine.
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
LIMIT_GIB = 21
SAMPLE_SECONDS = 0.02


def write_model(folder: Path) -> None:
    from benchmarks.synthetic import write_random_model  # here, so that this process stays small

    write_random_model(folder, "774M")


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
    return {
        "peak_gib": round(max(peaks_bytes.values()) / 2**30, 2),
        "peak_gib_by_activity": {activity: round(peak / 2**30, 2) for activity, peak in peaks_bytes.items()},
        "seconds": round(time.monotonic() - started),
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        writer = multiprocessing.get_context("spawn").Process(target=write_model, args=(scratch / "model",))
        writer.start()
        writer.join()
        (scratch / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 50)
        command = [
            *(Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2, ROOT / "launch/train.py"),
            *("--ds", ROOT / "ds_configs/zero3.json", "--model", scratch / "model", "--block-size", 64),
            *("--train-file", scratch / "text.txt", "--max-steps", 3),
            *("--cache-dir", scratch / "cache", "--output-dir", scratch / "run"),
        ]
        result = measure([str(part) for part in command], scratch / "run")
    print(json.dumps(result, indent=2))
    return 0 if result["peak_gib"] <= LIMIT_GIB else 1


if __name__ == "__main__":
    sys.exit(main())
