"""A rank's process in `estimate-memory --measure`. The folder holds trial.json, and gets result.json or error.txt."""

import statistics
import sys
from pathlib import Path

import torch.distributed as dist

from ds_finetune.errors import FinetuneError
from ds_finetune.runs.measurement import Trial, TrialResult
from ds_finetune.training.failures import explaining_failures
from ds_finetune.training.host import configure_host
from ds_finetune.training.peaks import measure_peaks
from ds_finetune.training.ranks import Ranks


def measure(trial: Trial) -> TrialResult:
    configure_host(trial.plan)
    from ds_finetune.training.trial import run_trial  # only now, so that DeepSpeed finds its environment set

    ranks = Ranks.join(trial.plan, trial.settings)
    updates = run_trial(trial, ranks)
    seconds = statistics.median(update.seconds for update in updates[1:])
    return TrialResult(
        peaks=measure_peaks(ranks),
        update_seconds=seconds,
        tokens_per_second=updates[-1].tokens / seconds,
        losses=[update.loss for update in updates if not update.skipped],
        num_skipped=sum(update.skipped for update in updates),
    )


def main(folder: Path) -> int:
    try:
        with explaining_failures(folder, folder / "launcher.log"):
            result = measure(Trial.model_validate_json((folder / "trial.json").read_bytes()))
    except FinetuneError as error:
        if error.messages:
            (folder / "error.txt").write_text("\n".join(error.messages))
        return error.exit_code
    if dist.get_rank() == 0:
        (folder / "result.json").write_text(result.model_dump_json())
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
