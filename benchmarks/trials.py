"""Plans for a shape on this machine's first card, runs the plan, and sets the prediction beside what was measured."""

import subprocess
import sys
from dataclasses import replace

from benchmarks.synthetic import gpt2_config
from ds_finetune import RunConfig
from ds_finetune.errors import Faults
from ds_finetune.launching.measuring import measure
from ds_finetune.models.outline import Outline
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import find_hardware
from ds_finetune.planning.request import Request
from ds_finetune.planning.search import find_plan
from ds_finetune.runs.measurement import Trial, TrialResult


def check(shape: str, num_ranks: int = 1, **settings) -> dict:
    """With more than one rank, this machine plays the first of a fake group, each rank on a node of its own."""
    if shape == "tiny":  # at the usual rate, it learns less in three updates than dropout hides
        settings |= {"learning_rate": 1e-2}
    config, faults = RunConfig(gpus=1, **settings), Faults()
    hardware = find_hardware(config, faults, to_run=True)
    faults.raise_if_any()
    model = Outline(shape, gpt2_config(shape).to_dict())
    request = Request.of(config, DeepSpeedFile(), replace(hardware, num_nodes=num_ranks, disk_bytes=None), model)
    estimate = find_plan(request).best
    trial = Trial.of(model, request, estimate.plan)
    if num_ranks == 1:
        result = measure(trial)
        is_sound = not result.num_skipped and result.losses[-1] < result.losses[0]
    else:
        output = subprocess.check_output([sys.executable, "-m", __name__], input=trial.model_dump_json(), text=True)
        result = TrialResult.model_validate_json(output.splitlines()[-1])
        is_sound = not result.num_skipped
    allocated_bytes = result.peaks.gpu_allocated_bytes
    return {
        "passed": is_sound and (allocated_bytes or 0) <= estimate.gpu.required_bytes,
        "gpu_error": allocated_bytes and estimate.gpu.peak_allocated_bytes / allocated_bytes - 1,
        "predicted": estimate.model_dump(),
        "measured": result.model_dump(),
    }


def _measure_as_one_of_many(trial: Trial) -> TrialResult:
    from ds_finetune.training import trial_worker
    from ds_finetune.training.host import configure_host

    configure_host(trial.plan)
    from benchmarks.allocations import fake_group

    with fake_group(0, trial.plan.num_ranks):
        return trial_worker.measure(trial)


if __name__ == "__main__":
    print("\n" + _measure_as_one_of_many(Trial.model_validate_json(sys.stdin.read())).model_dump_json())
