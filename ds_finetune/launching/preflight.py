"""All that can fail before the model loads. It ends with a locked run folder that the ranks can work from."""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console

from ds_finetune import demo
from ds_finetune.config import RunConfig
from ds_finetune.errors import Faults, InputError
from ds_finetune.launching.checked import CheckedRun, Invocation
from ds_finetune.launching.new_run import check_new_run
from ds_finetune.launching.resuming import check_resumed_run, is_to_be_resumed
from ds_finetune.launching.tracking import check_trackers
from ds_finetune.models.files import digest_of
from ds_finetune.models.tuning import KNOWN_SEQUENCES_FILE
from ds_finetune.planning.ds_config import idle_override_warnings
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import count_ranks
from ds_finetune.planning.plan import plan_warnings
from ds_finetune.runs.checkpoints import Survey
from ds_finetune.runs.claim import check_free_for_a_new_run, check_writable, fresh_folder
from ds_finetune.runs.console import print_labelled, print_warnings, printable
from ds_finetune.runs.files import link_or_copy, unwritable
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.header import example_rows, header_rows
from ds_finetune.runs.locks import leading_in
from ds_finetune.runs.record import RunRecord, Start


@contextmanager
def checked_run(config: RunConfig, faults: Faults, invocation: Invocation) -> Iterator[CheckedRun]:
    """Raises one InputError with every fault, those already in `faults` included. Prints the header.

    A folder that exists is locked before it is read. A new one is made only by `opened_run`, so a fault leaves none.
    """
    console = invocation.console
    ds_file = DeepSpeedFile.read(config.ds, faults)
    config = ds_file.applied_to(config, count_ranks(config, invocation.launched), faults)
    check_trackers(config, faults)
    if not invocation.only_resumes and demo.is_demonstration(config) and not _holds_a_run(config.output_dir):
        faults.raise_if_any()  # what was meant as the model or the data may be among them
        console.print(demo.ANNOUNCEMENT)
        config = demo.with_demonstration_settings(config)

    with ExitStack() as stack:
        config, remote = _with_remote(config, faults)
        is_locked = bool(config.output_dir) and (_holds_a_run(config.output_dir) or bool(remote))
        if config.output_dir and is_locked and not invocation.is_dry:
            check_writable(config.output_dir)
            stack.enter_context(_leading_in(config.output_dir, config, console))
            if remote and not config.overwrite_output_dir:
                from ds_finetune.mirroring.restore import restore  # late, because fsspec takes a while

                restore(RunFolder(config.output_dir), remote, lambda text: console.print(printable(text)))
        elif remote:
            print_warnings(console, ["A dry run does not look at --remote."])
        if config.output_dir and (invocation.only_resumes or is_to_be_resumed(config, RunFolder(config.output_dir))):
            run = check_resumed_run(config, ds_file, RunFolder(config.output_dir), faults, invocation)
        else:
            run = check_new_run(config, ds_file, faults, invocation)
        run.is_locked = is_locked
        _print_header(run, console)
        if invocation.is_dry and run.new_data and not invocation.is_for_a_cluster:
            print_labelled(console, example_rows(run.new_data))
        yield run


@contextmanager
def opened_run(run: CheckedRun, invocation: Invocation) -> Iterator[RunFolder]:
    """Fetches the weights, and sets the folder up for the ranks."""
    record, settings, console = run.record, run.record.settings, invocation.console
    minutes = settings.max_minutes
    start = start_from(record, run.survey, minutes and invocation.unix_seconds + 60 * minutes)
    if run.new_data and record.model.tuning.is_partial:
        record.model.weights_digest = digest_of(start.weight_files)
    folder = RunFolder(settings.output_dir or fresh_folder(folder_label(record)))
    with ExitStack() as stack:
        if not run.is_locked:
            stack.enter_context(_leading_in(folder.path, settings, console))
            # Again, as another run may have begun there while the data was prepared.
            check_free_for_a_new_run(settings)
            if folder.checkpoints.all() and not settings.overwrite_output_dir:
                raise InputError(f"Another run has begun in {folder.path}.\nChoose another --output-dir.")
        try:
            _set_up(folder, run, start)
        except OSError as error:
            raise unwritable(folder.path, error) from None
        print_labelled(console, [("Folder", str(folder.path))])
        yield folder


def start_from(record: RunRecord, survey: Survey, deadline_unix_seconds: float | None) -> Start:
    needs_weights = (not survey.step or record.model.tuning.is_partial) and not record.is_exported
    weight_files = record.model.weight_files() if needs_weights else ()
    return Start(
        step=survey.step,
        weight_files=weight_files,
        deadline_unix_seconds=deadline_unix_seconds,
        unix_seconds=time.time(),
        host=socket.gethostname(),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
    )


def rewind(folder: RunFolder, record: RunRecord, survey: Survey, start: Start) -> list[str]:
    """Takes the folder back to its newest sound checkpoint. Returns the warnings."""
    warnings = [
        f"{checkpoint.path.name} is damaged ({how}). It is set aside as "
        f"{folder.checkpoints.set_aside(checkpoint, 'damaged')}."
        for checkpoint, how in survey.damaged.items()
    ]
    fresh = {"state": "running", "activity": "Starting", "error": None, "mishap": None, "stop_reason": None}
    folder.begin(record.model_copy(update=fresh | {"start": start, "measured": None}))
    return warnings


def folder_label(record: RunRecord) -> str:
    return "demo" if demo.is_on_its_text(record.settings) else Path(record.model.name).name


def _set_up(folder: RunFolder, run: CheckedRun, start: Start) -> None:
    if run.record.is_exported:
        if run.record.state != "done":  # only the mirror is left
            folder.change(lambda _: run.record.model_copy(update={"state": "running", "stop_reason": None}))
        return
    if run.new_data:
        folder.forget_earlier_run()
    warnings = rewind(folder, run.record, run.survey, start)
    if run.new_data:
        # All of this goes into each export as it is.
        folder.tokenizer.mkdir(parents=True)
        run.new_data.vocabulary.save(folder.tokenizer, num_positions=run.record.model.shape.num_positions)
        run.record.model.data_format.save(folder.tokenizer)
        if hashes := run.new_data.protein_hashes:
            (folder.tokenizer / KNOWN_SEQUENCES_FILE).write_bytes(hashes)
    for digest, cache in run.token_caches.items():
        shutil.rmtree(folder.inputs / digest, ignore_errors=True)
        shutil.copytree(cache, folder.inputs / digest, copy_function=link_or_copy)
    for warning in warnings:
        folder.note("warning", start.step, warning)
    if run.resumption:
        folder.note("resume", start.step, "; ".join(run.resumption))


def _with_remote(config: RunConfig, faults: Faults) -> tuple[RunConfig, str | None]:
    """Returns the remote, given or stored. With one the run needs its folder now, to restore into."""
    remote = config.remote
    if remote is None and config.output_dir and _holds_a_run(config.output_dir) and not config.overwrite_output_dir:
        remote = RunFolder(config.output_dir).read().settings.remote
    if not remote:
        return config, None
    from ds_finetune.mirroring.remote import check_url

    with faults.collecting():
        check_url(remote, config.output_dir)
    if config.output_dir is None:
        faults.add(
            "--remote is given without --output-dir.\nName the local folder too, so that the command can resume."
        )
    faults.raise_if_any()
    return config, remote


def _holds_a_run(path: Path | None) -> bool:
    return path is not None and RunFolder(path).holds_a_run()


@contextmanager
def _leading_in(path: Path, config: RunConfig, console: Console) -> Iterator[None]:
    with leading_in(path, console.print, patience_seconds=60 * config.stall_minutes):
        yield


def _print_header(run: CheckedRun, console: Console) -> None:
    record = run.record
    if not record.is_exported:
        print_labelled(console, header_rows(record, run.survey.step))
    if run.resumption:
        print_labelled(console, [("Resume", "\n".join(run.resumption))])
    print_warnings(console, run.warnings)
    if not record.is_exported:
        idle = idle_override_warnings(record.plan, record.ds_file_values)
        print_warnings(console, plan_warnings(record.settings, record.plan) + idle)
