"""What each choice is worth: the time of an update and a rank's peak memory, with that one choice made otherwise.

    python -m benchmarks.tuning [NAME ...]

The 82M shape on the CPU, ZeRO-2 with offload, two rows of 512 tokens, dropout 0.1. It needs an idle machine.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.one_launch import launch
from benchmarks.traced_memory import Setting
from ds_finetune.runs.measurement import Trial
from ds_finetune.training import host
from ds_finetune.training.peaks import own_peak_bytes
from ds_finetune.training.ranks import Ranks
from ds_finetune.units import GIB

NUM_ROUNDS, NUM_UPDATES = 2, 5
WIDTH = 768


def patching(target: str, value):
    return lambda _: mock.patch(f"ds_finetune.{target}", value).start()


def with_zero(**values):
    return lambda trial: trial.deepspeed_config["zero_optimization"].update(values)


def with_stepwise_gelu(trial: Trial) -> None:
    trial.model["activation_function"] = "gelu_python_tanh"  # gelu_new's steps, under a name that we do not replace


def with_compiler(trial: Trial) -> None:
    trial.settings = trial.settings.model_copy(update={"compile": True})


CHANGES = {
    "as shipped": lambda _: None,
    "stepwise GELU": with_stepwise_gelu,
    "torch's attention": patching("weights.attention.has_fused_dropout", lambda _: True),
    "all logits at once": patching("weights.loss.CHUNK_POSITIONS", 1024),
    "no padded vocabulary": patching("weights.loss.VOCABULARY_MULTIPLE", 1),
    "small buckets": with_zero(reduce_bucket_size=WIDTH**2),
    "large overlapped buckets": with_zero(reduce_bucket_size=50_000_000, overlap_comm=True),
    "glibc's defaults": patching("training.host._LIBC", object()),
    "compiled": with_compiler,
}


def measure(name: str) -> dict:
    trial = Setting("82M", "cpu", 2, "optimizer", "fp32", 1, 2, 512, 1, 0).trial()
    trial.num_updates = NUM_UPDATES
    CHANGES[name](trial)
    host.configure_host(trial.plan)
    with host.importing_libraries():
        from ds_finetune.training.trial import run_trial
    first, *later = run_trial(trial, Ranks.join(trial.plan, trial.settings))
    return {
        "seconds": [update.seconds for update in later],
        "first_seconds": first.seconds,
        "data_wait_seconds": max(update.data_wait_seconds for update in later),
        "peak_gib": own_peak_bytes() / GIB,
    }


def main() -> None:
    results: dict[str, list[dict]] = {name: [] for name in sys.argv[1:] or CHANGES}
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(NUM_ROUNDS):
            for name, rounds in results.items():
                launch("benchmarks.tuning", [name, Path(scratch, "result")], 1)
                rounds.append(json.loads(Path(scratch, "result").read_text()))
    for name, rounds in results.items():
        seconds = [each for one in rounds for each in one["seconds"]]
        print(
            f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}),",
            *(f"{key} {max(one[key] for one in rounds):.3g}" for key in rounds[0] if key != "seconds"),
        )


if __name__ == "__main__":
    if "RANK" in os.environ:
        Path(sys.argv[2]).write_text(json.dumps(measure(sys.argv[1])))
    else:
        main()
