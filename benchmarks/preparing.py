"""Time and peak memory of `prepare` as the data grows, and from the cache.

DS_FINETUNE_DATA=folder python -m benchmarks.preparing
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NUM_PROTEINS = 1_000_000


def prepare(model: object, path: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "ds_finetune", "prepare", "--model", model, "--train-file", path]
    started = time.monotonic()
    process = subprocess.Popen([*map(str, command), f"--cache-dir={path.parent / 'cache'}"], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {"seconds": round(time.monotonic() - started, 1), "peak_gib": round(usage.ru_maxrss / 2**20, 3)}


def write_repeated(path: Path, text: str, size_mb: int) -> Path:
    with path.open("w") as file:
        while file.tell() < size_mb * 10**6:
            file.write(text[: size_mb * 10**6 - file.tell()])
    return path


def write_proteins(path: Path, family: Path) -> Path:
    """Each is a real protein with its start replaced, so that they differ."""
    sequences = ["".join(record.split("\n")[1:]) for record in family.read_text().split(">")[1:]]
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(NUM_PROTEINS):
            start = "".join(generator.choices("ACDEFGHIKLMNPQRSTVWY", k=8))
            file.write(f">{number}\n{start}{sequences[number % len(sequences)][8:]}\n")
    return path


def main() -> int:
    data = Path(os.environ["DS_FINETUNE_DATA"])
    text = (data / "shakespeare.txt").read_text()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        results = {
            "20 MB": prepare("distilgpt2", write_repeated(scratch / "20.txt", text, 20)),
            "200 MB": prepare("distilgpt2", write_repeated(scratch / "200.txt", text, 200)),
            "200 MB again": prepare("distilgpt2", scratch / "200.txt"),
            "20 MB in one line": prepare(
                "distilgpt2", write_repeated(scratch / "line.txt", " ".join(text.split()), 20)
            ),
            "proteins": prepare(
                data / "protgpt2-tokenizer", write_proteins(scratch / "a.fa", data / "luciferase_2250.fasta")
            ),
        }
    print(json.dumps(results, indent=2))
    small, large = results["20 MB"], results["200 MB"]
    is_flat = large["seconds"] <= 11 * small["seconds"] and large["peak_gib"] <= 1.3 * small["peak_gib"]
    return not (is_flat and results["proteins"]["peak_gib"] < 1.5)


if __name__ == "__main__":
    sys.exit(main())
