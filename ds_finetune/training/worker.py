"""A rank's process. It never talks to the user: output goes to its log, and a failure to `run.json`."""

import errno
import os
import re
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from ds_finetune.errors import FinetuneError, TrainingError
from ds_finetune.runs.folder import RunFolder
from ds_finetune.training.host import configure_host
from ds_finetune.training.ranks import Ranks

_CONNECTION_LOST = re.compile(r"Connection (reset|closed) by peer|Broken pipe|remote process exited")


class RankLost(TrainingError):
    """Another rank has died. Its cause is the one to report."""


def send_output_to_log(folder: RunFolder, rank: int) -> None:
    """At the level of file descriptors, since NCCL, gloo and torch's C++ write there directly."""
    sys.stdout.flush()
    sys.stderr.flush()
    with folder.rank_log(rank).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def work(folder: RunFolder, store: dist.Store | None = None) -> None:
    """Does this rank's part of the run that `folder` describes. Any failure is raised as a FinetuneError."""
    try:
        record = folder.read()
        configure_host(record.plan, record.model.shape.num_parameters)
        # Imported only now, so that DeepSpeed finds its environment set and its greetings go to the log.
        from ds_finetune.training.run import run_rank

        dataset = record.data.load(record.settings)
        run_rank(folder, record, dataset, Ranks.join(record.plan, store))
    except FinetuneError:
        raise
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, RuntimeError) and _CONNECTION_LOST.search(str(error)):
            raise RankLost from error
        raise TrainingError(_explain(error, folder, int(os.environ["RANK"]))) from error


def _explain(error: Exception, folder: RunFolder, rank: int) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"GPU {rank} ran out of memory.\nTry, in this order: --micro-batch-size 1, "
            "--activation-checkpointing all, --offload optimizer, --offload all, a smaller --block-size."
        )
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "The host ran out of memory.\nClose other programs, offload less, or take a smaller model."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk that holds {folder.path} is full.\nFree some space, or choose another --output-dir."
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"Rank {rank} failed with {summary}\nThe details are in {folder.rank_log(rank)}."


def main() -> int:
    """What `ds-finetune train` starts for each rank."""
    folder = RunFolder(Path(sys.argv[1]))
    send_output_to_log(folder, int(os.environ["RANK"]))
    try:
        work(folder)
    except FinetuneError as error:
        if not isinstance(error, RankLost):
            folder.fail("\n".join(error.messages))
        return error.exit_code
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
