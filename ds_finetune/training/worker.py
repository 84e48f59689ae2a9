"""A rank's process. It never talks to the user: output goes to its log, and a failure to `run.json`."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from ds_finetune.errors import FinetuneError
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.locks import working_in
from ds_finetune.stopping import LAUNCHER_DIED, StopRequest, own_launchers
from ds_finetune.training.failures import RankFailure, RankLost, explaining_failures
from ds_finetune.training.host import configure_host, importing_libraries
from ds_finetune.training.ranks import Ranks


def send_output_to_log(folder: RunFolder, rank: int) -> None:
    """At the level of file descriptors, since NCCL, gloo and torch's C++ write there directly."""
    sys.stdout.flush()
    sys.stderr.flush()
    with folder.rank_log(rank).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def work(folder: RunFolder, stop: StopRequest, store: dist.Store | None = None) -> None:
    """Does this rank's part of the run that `folder` describes. Any failure is raised as a FinetuneError."""
    rank = int(os.environ["RANK"])
    with (
        working_in(folder.path) if rank == 0 else nullcontext(),
        explaining_failures(folder.path, folder.rank_log(rank)),
    ):
        if stop.reason == LAUNCHER_DIED:  # before we held the lock, so the folder may be another start's by now
            raise RankLost
        record = folder.read()
        configure_host(record.plan)
        # Imported only now, so that DeepSpeed finds its environment set and its greetings go to the log.
        with importing_libraries():
            from ds_finetune.training.run import run_rank

        dataset = record.data.load(folder.inputs, record.settings)
        run_rank(folder, record, dataset, Ranks.join(record.plan, record.settings, store), stop)


def main() -> int:
    """What `ds-finetune train` starts for each rank."""
    folder = RunFolder(Path(sys.argv[1]))
    send_output_to_log(folder, int(os.environ["RANK"]))
    with StopRequest(own_launchers()).listening(even_if_ignored=True) as stop:
        stop.is_deferred = True
        try:
            work(folder, stop)
        except FinetuneError as error:
            if error.messages:
                folder.report_failure(
                    "\n".join(error.messages), error.mishap if isinstance(error, RankFailure) else None
                )
            return error.exit_code
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
