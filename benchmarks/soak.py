"""Kills a run at random moments, saves included, and compares its end with an undisturbed run's, bit for bit.

python -m benchmarks.soak [NUM_KILLS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.synthetic import write_random_model
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder

STEPS_PER_KILL = 8
LONGEST_WAIT_SECONDS = 0.4


def kill_at_random(command: list[str], folder: RunFolder, generator: random.Random) -> str:
    """Mostly soon after the ranks have begun to update, and otherwise during the start-up. Says what it hit."""
    first_step = folder.last_step()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if is_early := generator.random() < 0.2:
        time.sleep(generator.uniform(0, 2))
    else:
        while folder.last_step() <= first_step:
            assert process.poll() is None, "the run ended by itself"
            time.sleep(0.02)
        time.sleep(generator.uniform(0, LONGEST_WAIT_SECONDS))
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    return "start-up" if is_early else "save" if list(folder.checkpoints.path.glob(".*.partial")) else "update"


def main() -> int:
    num_kills = int(sys.argv[1]) if sys.argv[1:] else 50
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "text.txt").write_text("".join(f"Line {number} of the soak.\n" for number in range(200)))
        flags = [
            *("train", "--model", write_random_model(scratch / "model", "tiny"), "--train-file", scratch / "text.txt"),
            *("--gpus", 2, "--zero-stage", 3, "--offload", "optimizer", "--save-every", 1),
            *("--max-steps", STEPS_PER_KILL * num_kills, "--cache-dir", scratch / "cache"),
        ]
        undisturbed, killed = RunFolder(scratch / "undisturbed"), RunFolder(scratch / "killed")

        def command(folder: RunFolder) -> list[str]:
            return [sys.executable, "-m", "ds_finetune", *map(str, flags), "--output-dir", str(folder.path)]

        generator = random.Random(0)
        hits = Counter(kill_at_random(command(killed), killed, generator) for _ in range(num_kills))
        for folder in (killed, undisturbed):
            subprocess.run(command(folder), stdout=subprocess.DEVNULL, check=True)
        weights = {(folder.path / "model.safetensors").read_bytes() for folder in (killed, undisturbed)}
        losses = {str([line.get("loss") for line in read_lines(each.metrics_file)]) for each in (killed, undisturbed)}
    print(json.dumps({"kills": hits, "same_weights": len(weights) == 1, "same_losses": len(losses) == 1}))
    return len(weights) > 1 or len(losses) > 1


if __name__ == "__main__":
    sys.exit(main())
