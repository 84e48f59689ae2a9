"""One rank of a run that `deepspeed` or `torchrun` started.

The first rank checks and prepares the run, and talks to the user. The others wait for its word on the launcher's
key-value store, which unlike a collective can wait as long as tokenising or a mirror takes.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from ds_finetune.errors import Faults, FinetuneError, TrainingError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.leading import lead
from ds_finetune.launching.meeting import PROBE_KEY, launched_ranks, meet_other_nodes, report_this_node
from ds_finetune.launching.recovery import flags_to_try
from ds_finetune.launching.threads import threads_per_rank
from ds_finetune.planning.nodes import LaunchedRanks
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.result import RunResult
from ds_finetune.stopping import StopRequest
from ds_finetune.training.failures import RankFailure, RankLost
from ds_finetune.training.worker import send_output_to_log, work

JOINING_TIMEOUT = timedelta(minutes=30)
PREPARATION_TIMEOUT = timedelta(days=1)
RANK_LOST = (
    "Another rank died or stalled, or its node is gone. Exit code -9 may mean that its host ran out of memory.\n"
    "`ds-finetune resume` goes on from the last checkpoint, and --host-memory plans for less."
)


class ReportedElsewhere(FinetuneError):
    """The run failed, and another rank is saying why."""


class FirstRank:
    """A context. The other ranks stay until it ends, as the exit of one makes a launcher kill the rest."""

    def __enter__(self) -> "FirstRank":
        self._store = _open_store()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(dist.DistError):
            has_begun = self._store.check(["folder"])
            self._store.set("ended", "")
            if not has_begun:
                self._store.set(PROBE_KEY, "")
                self._store.set("folder", "")
            # This process may be the store's host. After a failure, the others may never come.
            if not has_begun or not isinstance(error, TrainingError | ReportedElsewhere):
                self._store.wait([f"left/{rank}" for rank in range(1, launched_ranks().in_all)], timedelta(minutes=1))

    def meet(self, folder: Path, faults: Faults) -> LaunchedRanks:
        return meet_other_nodes(self._store, folder, faults)

    def lead(self, run: CheckedRun, invocation: Invocation, stop: StopRequest) -> RunResult:
        return lead(run, invocation, stop, partial(self._run_ranks, stop=stop))

    def _run_ranks(self, folder: RunFolder, stop: StopRequest) -> None:
        self._store.set("folder", str(folder.path.absolute()))
        _work(folder, self._store, stop)


def follow(stop: StopRequest) -> None:
    """For every other rank."""
    stop.is_deferred = True
    store = _open_store()
    try:
        if os.environ["LOCAL_RANK"] == "0":
            report_this_node(store)
        store.wait(["folder"], PREPARATION_TIMEOUT)
        path = os.fsdecode(store.get("folder"))
    except dist.DistError:
        raise ReportedElsewhere from None
    if path:
        _work(RunFolder(Path(path)), store, stop)
    with suppress(dist.DistError):  # the first rank may be gone before it acknowledges this
        store.wait(["ended"], PREPARATION_TIMEOUT)
        store.set(f"left/{os.environ['RANK']}", "")


def _open_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=JOINING_TIMEOUT))
    return dist.PrefixStore(f"ds-finetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _work(folder: RunFolder, store: dist.Store, stop: StopRequest) -> None:
    torch.set_num_threads(threads_per_rank(launched_ranks().on_this_node))
    try:
        with _output_in_log(folder):
            work(folder, stop, dist.PrefixStore("group", store))
    except FinetuneError as error:
        message = RANK_LOST if isinstance(error, RankLost) else "\n".join(error.messages)
        if isinstance(error, RankFailure) and error.mishap in ("gpu_memory", "host_memory"):
            message = f"{message.splitlines()[0]}\n{flags_to_try(folder.read(), error.mishap, launched_ranks())}"
        # Whichever rank fails first speaks, because the launcher then stops the rest.
        if folder.fail(message):
            raise TrainingError(message) from None
        raise ReportedElsewhere from None
    dist.destroy_process_group()


@contextmanager
def _output_in_log(folder: RunFolder) -> Iterator[None]:
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    send_output_to_log(folder, int(os.environ["RANK"]))
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
