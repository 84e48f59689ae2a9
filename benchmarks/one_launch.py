"""Carries out many whole runs in one launch of real ranks, since a launch takes longer than a tiny run."""

import io
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ds_finetune import FinetuneError, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.launching.checked import Invocation
from ds_finetune.launching.preflight import checked_run, opened_run
from ds_finetune.runs.console import make_console
from ds_finetune.runs.folder import RunFolder
from ds_finetune.stopping import StopRequest

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 900


def launch(module: str, arguments: Sequence[object], num_ranks: int) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={num_ranks}", "-m", module, *map(str, arguments)]
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            launcher.terminate()  # unlike a kill, this stops its ranks too
    if launcher.returncode:
        raise RuntimeError(f"{module} failed:\n{output[-6000:]}")


def run_all(configs: Sequence[RunConfig], module: str = "benchmarks.one_launch") -> list[RunFolder]:
    """The runs must have the same number of ranks. One that fails on all its ranks does not stop the others."""
    invocation = Invocation(make_console(io.StringIO()))
    with ExitStack() as stack:
        runs = [stack.enter_context(checked_run(config, Faults(), invocation)) for config in configs]
        folders = [stack.enter_context(opened_run(run, invocation)) for run in runs]
        (num_ranks,) = {run.record.plan.num_ranks for run in runs}
        launch(module, [folder.path.absolute() for folder in folders], num_ranks)
    return folders


def work_through(paths: Sequence[str]) -> None:
    from ds_finetune.training.worker import work

    for folder in (RunFolder(Path(path)) for path in paths):
        try:
            work(folder, StopRequest())
        except FinetuneError as error:
            if error.__cause__:  # unforeseen, so the other ranks may be waiting for this one
                raise
            folder.fail("\n".join(error.messages))


if __name__ == "__main__":
    import torch.distributed as dist

    work_through(sys.argv[1:])
    dist.destroy_process_group()
