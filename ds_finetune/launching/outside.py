"""One rank of a run that `deepspeed` or `torchrun` started.

The first rank checks and prepares the run, and talks to the user. The others wait for its verdict on the
launcher's key-value store, which unlike a collective can wait as long as tokenising takes.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console

from ds_finetune.errors import FinetuneError, TrainingError
from ds_finetune.launching.preflight import CheckedRun, opened_run
from ds_finetune.launching.supervisor import terminating_as_interrupt
from ds_finetune.launching.threads import threads_per_rank
from ds_finetune.planning.hardware import LaunchedRanks
from ds_finetune.runs.console import make_console
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.progress import showing_progress
from ds_finetune.runs.result import RunResult, read_result
from ds_finetune.training.failures import RankLost
from ds_finetune.training.ranks import COLLECTIVE_TIMEOUT
from ds_finetune.training.worker import send_output_to_log, work

PREPARATION_TIMEOUT = timedelta(days=1)
RANK_LOST = (
    "The launcher stopped the run before it finished, on a signal or because a rank died.\n"
    "If it reports exit code -9, the host ran out of memory: offload less, or take a smaller model."
)


class ReportedElsewhere(FinetuneError):
    """The run failed, and another rank is saying why."""


def launched_ranks() -> LaunchedRanks:
    in_all = os.environ["WORLD_SIZE"]
    on_this_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or in_all
    return LaunchedRanks(on_this_node=int(on_this_node), in_all=int(in_all))


@contextmanager
def leading() -> Iterator[Callable[[CheckedRun], RunResult]]:
    """For the first rank. Gives the function that runs a run; if it is not called, the others just exit."""
    store = _open_store()

    def lead(run: CheckedRun) -> RunResult:
        with ExitStack() as stack:
            terminal = stack.enter_context(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
            console = make_console(terminal)
            folder = stack.enter_context(opened_run(run, console))
            store.set("folder", str(folder.path.absolute()))
            _work(folder, store, console)
            return read_result(folder)

    try:
        yield lead
    finally:
        if not store.check(["folder"]):
            store.set("folder", "")
            # This process may be the store's host, and its exit makes the launcher stop the others mid-word.
            store.wait([f"left/{rank}" for rank in range(1, launched_ranks().in_all)], COLLECTIVE_TIMEOUT)


def follow() -> None:
    """For every other rank."""
    store = _open_store()
    store.wait(["folder"], PREPARATION_TIMEOUT)
    if path := os.fsdecode(store.get("folder")):
        _work(RunFolder(Path(path)), store, None)
    else:
        with suppress(dist.DistError):  # the first rank may be gone before it acknowledges this
            store.set(f"left/{os.environ['RANK']}", "")


def _open_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
    return dist.PrefixStore(f"ds-finetune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _work(folder: RunFolder, store: dist.Store, console: Console | None) -> None:
    torch.set_num_threads(threads_per_rank(launched_ranks().on_this_node))
    try:
        with ExitStack() as stack:
            stack.enter_context(_output_in_log(folder))
            if console:
                stack.enter_context(showing_progress(folder, console))
            stack.enter_context(terminating_as_interrupt())
            work(folder, dist.PrefixStore("group", store))
    except (FinetuneError, KeyboardInterrupt) as error:
        is_explained = not isinstance(error, KeyboardInterrupt | RankLost)
        message = "\n".join(error.args) if is_explained else RANK_LOST
        # Whichever rank fails first speaks, because the launcher then stops the rest.
        if (is_explained or console) and folder.fail(message):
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
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
