"""Starts a run's ranks, watches them, and starts them again after a mishap."""

import itertools
import sys
import time
from contextlib import suppress
from functools import partial

from ds_finetune.config import RunConfig
from ds_finetune.errors import Faults, TrainingError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.leading import lead
from ds_finetune.launching.preflight import checked_run, rewind, start_from
from ds_finetune.launching.recovery import NOTHING_LEANER, leaner_fields
from ds_finetune.launching.torchrun import explain_silent_death, started_ranks
from ds_finetune.planning.host import count_oom_kills
from ds_finetune.runs.console import make_console
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import Mishap, RunRecord
from ds_finetune.runs.result import RunResult
from ds_finetune.stopping import StopRequest
from ds_finetune.units import counted

__all__ = ["RunResult", "supervise", "train"]

LEAST_STARTUP_SECONDS = 600  # importing torch from a cold network disk takes minutes


def train(config: RunConfig) -> RunResult:
    """Trains in separate processes, shows progress on standard error, and returns once the model is checked.

    Called again with the same `output_dir`, it resumes. It raises InputError or DoesNotFitError before the model
    loads, TrainingError if the run fails, and StoppedError if it was stopped and can be resumed.
    """
    invocation = Invocation(make_console(sys.stderr))
    with StopRequest().listening() as stop, checked_run(config, Faults(), invocation) as run:
        return supervise(run, invocation, stop)


def supervise(run: CheckedRun, invocation: Invocation, stop: StopRequest) -> RunResult:
    return lead(run, invocation, stop, partial(_run_until_it_ends, stop=stop))


def _run_until_it_ends(folder: RunFolder, stop: StopRequest) -> None:
    for num_restarts in itertools.count():
        message, mishap = _start_and_watch(folder, stop)
        record = folder.read()
        if record.state != "running" or record.is_exported:
            return
        if mishap is None:
            raise TrainingError(message)
        if reason := record.stop_reason or stop.reason:
            folder.update(state="stopped", activity=None, stop_reason=reason)
            return
        if num_restarts >= record.settings.max_restarts:
            raise TrainingError(f"{message}\nIt has been restarted {counted(num_restarts, 'time')} (--max-restarts).")
        _prepare_restart(folder, record, message, mishap)


def _start_and_watch(folder: RunFolder, stop: StopRequest) -> tuple[str, Mishap | None]:
    """Returns what went wrong, in case that the run has not ended well."""
    record, num_oom_kills = folder.read(), count_oom_kills()
    stall_seconds = 60 * record.settings.stall_minutes
    last_beat, deadline = None, time.monotonic() + max(stall_seconds, LEAST_STARTUP_SECONDS)
    is_stop_passed_on = False
    with started_ranks(
        "ds_finetune.training.worker", folder.path, record.plan.num_ranks, folder.launcher_log
    ) as launcher:
        while launcher.is_working():
            if stop.reason and not is_stop_passed_on:
                is_stop_passed_on = True
                with suppress(OSError):
                    folder.update(stop_reason=stop.reason)
                folder.note(
                    "stop", folder.last_step(), "Stopping after this update, with a save. Ctrl-C again quits at once."
                )
            with suppress(OSError):
                if (beat := folder.heartbeat_file.stat().st_mtime_ns) != last_beat:
                    last_beat, deadline = beat, time.monotonic() + stall_seconds
            if time.monotonic() > deadline:
                minutes = f"{record.settings.stall_minutes:g} minutes"
                return (
                    f"The ranks made no progress for {minutes}.\nIf they are only slow, raise --stall-minutes.",
                    "crash",
                )
    if (record := folder.read()).error:
        return record.error, record.mishap
    return explain_silent_death(
        folder.launcher_log, was_oom_kill=num_oom_kills is None or count_oom_kills() != num_oom_kills
    )


def _prepare_restart(folder: RunFolder, record: RunRecord, message: str, mishap: Mishap) -> None:
    cause, plan = message.splitlines()[0], ""
    if mishap != "crash":
        fields = leaner_fields(record, mishap)
        if not fields:
            raise TrainingError(f"{cause}\n{NOTHING_LEANER}")
        record = record.model_copy(update=fields)
        plan = f", on a leaner plan with the same global batch: {' '.join(record.plan.flags)}"
    survey = folder.checkpoints.survey()
    survey.raise_if_all_damaged()
    for warning in rewind(folder, record, survey, start_from(record, survey, record.start.deadline_unix_seconds)):
        folder.note("warning", survey.step, warning)
    folder.note("restart", survey.step, f"{cause} Restarting from step {survey.step:,}{plan}.")
