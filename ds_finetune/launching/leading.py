"""The work of the one process that talks to the user, whichever launcher starts the ranks."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from ds_finetune.errors import FinetuneError, StoppedError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.preflight import opened_run
from ds_finetune.launching.tracking import tracking
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.progress import showing_progress
from ds_finetune.runs.result import RunResult, read_result
from ds_finetune.stopping import StopRequest

if TYPE_CHECKING:
    from ds_finetune.mirroring.mirror import Mirror

# A stopped or failed run has less to wait for than a finished one, whose model exists nowhere else.
BRIEF_PATIENCE_SECONDS = 60


def lead(
    run: CheckedRun, invocation: Invocation, stop: StopRequest, run_ranks: Callable[[RunFolder], None]
) -> RunResult:
    """`run_ranks` returns once the run has stopped or has been exported, and raises if it has failed."""
    with ExitStack() as stack:
        folder = stack.enter_context(opened_run(run, invocation))
        if run.record.state == "done" and run.record.is_exported:
            return read_result(folder)
        stack.enter_context(showing_progress(folder, invocation.console, invocation.unix_seconds))
        for name in dict.fromkeys(run.record.settings.track):
            stack.enter_context(tracking(name, folder))
        mirror = _start_mirror(folder, run, stack)
        try:
            stop.is_deferred = True
            if not run.record.is_exported:
                run_ranks(folder)
            _conclude(folder, mirror, stop)
        except KeyboardInterrupt:
            folder.update(state="stopped", activity=None, stop_reason="a second Ctrl-C")
        except FinetuneError as error:
            if error.messages:
                folder.fail("\n".join(error.messages))
            if mirror:
                mirror.finish(folder.read(), BRIEF_PATIENCE_SECONDS, lambda: False)
            raise
        if folder.read().state != "done":
            raise StoppedError(_describe_stop(folder))
        return read_result(folder)


def _start_mirror(folder: RunFolder, run: CheckedRun, stack: ExitStack) -> "Mirror | None":
    if not run.record.settings.remote:
        return None
    from ds_finetune.mirroring.mirror import Mirror  # late, because fsspec takes a while

    # A new run gets here only if the remote held nothing saved, or if the user asked to overwrite it.
    mirror = Mirror(folder, run.record.settings.remote, replaces_another_run=run.new_data is not None)
    return stack.enter_context(closing(mirror))


def _conclude(folder: RunFolder, mirror: "Mirror | None", stop: StopRequest) -> None:
    record = folder.read()
    patience_seconds = 60 * record.settings.stall_minutes
    if not record.is_exported:
        if mirror and not mirror.finish(record, min(patience_seconds, BRIEF_PATIENCE_SECONDS), lambda: False):
            folder.note("warning", folder.last_step(), "The last checkpoint has not reached the mirror.")
        return
    if mirror:
        folder.update(activity="Mirroring the model")
        num_earlier_signals = len(stop.signals)

        def is_told_to_stop() -> bool:
            return len(stop.signals) > num_earlier_signals or bool(folder.read().stop_reason)

        if not mirror.finish(record.model_copy(update={"state": "done"}), patience_seconds, is_told_to_stop):
            folder.update(state="stopped", activity=None, stop_reason="a mirror that did not answer")
            return
    folder.update(state="done", activity=None)


def _describe_stop(folder: RunFolder) -> str:
    record, command = folder.read(), f"ds-finetune resume {shlex.quote(str(folder.path))}"
    if record.is_exported:
        return f"The model is in {folder.path}, but it has not reached {record.settings.remote}.\nTo send it: {command}"
    step = folder.checkpoints.newest_step()
    saved = f"Step {step:,} of {record.schedule.num_steps:,} is saved" if step else "Nothing was saved yet"
    return f"Stopped on {record.stop_reason}. {saved}.\nTo go on: {command}"
