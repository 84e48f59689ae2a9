"""Tries a plan out on this machine."""

import shutil
import tempfile
from pathlib import Path

from ds_finetune.errors import TrainingError
from ds_finetune.launching.torchrun import explain_silent_death, started_ranks
from ds_finetune.runs.measurement import Trial, TrialResult


def measure(trial: Trial) -> TrialResult:
    folder = Path(tempfile.mkdtemp(prefix="ds-finetune-trial-"))  # kept after a failure, for its log
    log_file, result_file, error_file = (folder / name for name in ("launcher.log", "result.json", "error.txt"))
    (folder / "trial.json").write_text(trial.model_dump_json())
    with started_ranks("ds_finetune.training.trial_worker", folder, trial.plan.num_ranks, log_file) as launcher:
        while launcher.is_working():
            pass
    if not result_file.exists():
        raise TrainingError(
            error_file.read_text() if error_file.exists() else explain_silent_death(log_file, was_oom_kill=True)[0]
        )
    result = TrialResult.model_validate_json(result_file.read_bytes())
    shutil.rmtree(folder)
    return result
