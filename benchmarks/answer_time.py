"""How long `estimate-memory` takes from a cold start, beside `import torch`.

python -m benchmarks.answer_time
"""

import json
import statistics
import subprocess
import sys
import time

ESTIMATE = [sys.executable, "-m", "ds_finetune", "estimate-memory"]
COMMANDS = {
    "import torch": [sys.executable, "-c", "import torch"],
    "a plan": [*ESTIMATE, "--model", "gpt2-xl", "--gpu", "2080ti", "--gpus", "2", "--host-memory", "48GiB"],
    "a refusal": [*ESTIMATE, "--model", "gpt2-xl", "--gpu", "t4", "--host-memory", "8GiB"],
    "two models on this machine": ESTIMATE,
}
NUM_ROUNDS = 9


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode in (0, 3)
    return time.perf_counter() - started


def main() -> int:
    rounds = [{name: seconds(command) for name, command in COMMANDS.items()} for _ in range(NUM_ROUNDS)]
    medians = {name: round(statistics.median(each[name] for each in rounds), 3) for name in COMMANDS}
    print(json.dumps(medians, indent=2))
    limit = medians.pop("import torch") / 2
    return max(medians.values()) >= limit


if __name__ == "__main__":
    sys.exit(main())
