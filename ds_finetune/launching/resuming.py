"""Checks a command that goes on with the run in a folder."""

from dataclasses import replace
from pathlib import Path

from ds_finetune.config import RunConfig, flag
from ds_finetune.data.cache import Show
from ds_finetune.data.preparation import find_sources, prepare_data
from ds_finetune.errors import Faults, InputError
from ds_finetune.launching.checked import CheckedRun, Invocation, check_sample_prompts, plan_or_refuse, planned_fields
from ds_finetune.launching.resume_rules import JUDGED_BY_TOKENS, continued_schedule, merged_settings, way_on
from ds_finetune.models.outline import Outline
from ds_finetune.models.vocabulary import Vocabulary
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.gpus import detect_gpus
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.replanning import staying_close_to
from ds_finetune.planning.request import Request
from ds_finetune.planning.schedule import schedule_warnings
from ds_finetune.runs.console import showing_status
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord, installed_versions


def is_to_be_resumed(config: RunConfig, folder: RunFolder) -> bool:
    """A run that saved nothing gives way to a changed command."""
    if config.overwrite_output_dir or not folder.holds_a_run():
        return False
    record = folder.read()
    is_same_command = record.settings == config.with_absolute_paths() and folder.tokenizer.is_dir()
    is_adjusted = record.schedule.peak_learning_rate != record.settings.learning_rate
    return bool(folder.checkpoints.all() or record.exported_step or (is_same_command and is_adjusted))


def request_of(record: RunRecord, ds_file: DeepSpeedFile, hardware: Hardware) -> Request:
    settings = record.settings.model_copy(update={"block_size": record.data.block_size})
    request = Request.of(settings, ds_file, hardware, Outline(record.model.name, record.model.config))
    return replace(request, new_token_id=record.model.tuning.new_token_id)


def check_resumed_run(
    given: RunConfig, ds_file: DeepSpeedFile, folder: RunFolder, faults: Faults, invocation: Invocation
) -> CheckedRun:
    stored = folder.read()
    before = stored.settings.model_copy(update={"block_size": stored.data.block_size})
    if given.model and stored.model.weights_digest and not stored.is_exported:
        # The frozen weights may have moved. Their digest says whether they are the same.
        stored.model.name = str(given.with_absolute_paths().model)
        before = before.model_copy(update={"model": stored.model.name})
    settings, changes = merged_settings(before, given.with_absolute_paths(), faults)
    if not given.is_given("gpus") and (invocation.launched or 0 < len(detect_gpus()) < (settings.gpus or 0)):
        settings = settings.model_copy(update={"gpus": None})
    resets_rate = invocation.only_resumes and given.is_given("learning_rate")
    schedule = continued_schedule(stored.schedule, before, settings, resets_rate=resets_rate)
    record = stored.model_copy(update={"settings": settings, "schedule": schedule, "versions": installed_versions()})
    run = CheckedRun(record, schedule_warnings(_as_given(settings, given), schedule, stored.data.held_out.num_rows))
    vocabulary = folder.vocabulary()
    check_sample_prompts(settings, record.model.data_format, vocabulary, record.model.shape, faults)
    with faults.collecting(), showing_status(invocation.console, "Reading the data") as show:
        _check_data(run, given, folder, vocabulary, show)
    hardware = invocation.hardware(settings, faults)
    faults.raise_if_any()

    has_model = (folder.path / "model.safetensors").exists()
    if stored.is_exported and has_model and schedule.num_steps <= stored.schedule.num_steps:
        return _finished(stored, settings, changes, folder)
    with invocation.console.status("Verifying the checkpoint"):
        run.survey = folder.checkpoints.survey()
    _check_step(run, stored, folder)

    if hardware.disk_bytes is not None:
        hardware = replace(hardware, disk_bytes=hardware.disk_bytes + folder.checkpoints.size_bytes())
    request = request_of(record, ds_file if given.ds else DeepSpeedFile(stored.ds_file_values), hardware)
    run.warnings += hardware.notes
    estimate = staying_close_to(stored.plan, request) or plan_or_refuse(request, run.warnings)
    run.record = record.model_copy(update={"exported_step": None, **planned_fields(request, estimate)})
    where = f"from step {run.survey.step:,} of {schedule.num_steps:,}" if run.survey.step else "from the start"
    run.resumption = [where + ("" if estimate.plan == stored.plan else ", on another plan"), *changes]
    if schedule.peak_learning_rate != settings.learning_rate:
        run.resumption.append(f"the peak rate stays at {schedule.peak_learning_rate:g}, as adjusted")
    return run


def _as_given(settings: RunConfig, given: RunConfig) -> RunConfig:
    """Stored settings all count as given, which would bring warnings about flags that nobody passed."""
    return given.with_defaults(dict(settings))


def _finished(stored: RunRecord, settings: RunConfig, changes: list[str], folder: RunFolder) -> CheckedRun:
    """It is left alone, unless its model has yet to reach a remote."""
    needs_mirror = settings.remote and (stored.state != "done" or settings.remote != stored.settings.remote)
    own = {"remote": settings.remote, "output_dir": folder.path, "stall_minutes": settings.stall_minutes}
    state = "running" if needs_mirror else stored.state
    record = stored.model_copy(update={"settings": stored.settings.model_copy(update=own), "state": state})
    idle = [line for line in changes if not line.startswith(("--remote", "--stall"))]
    warnings = [f"This has no effect on a finished run: {line}" for line in idle]
    said = f"this run has finished its {stored.schedule.num_steps:,} updates; more --max-steps or --epochs continue it"
    return CheckedRun(record, warnings, resumption=[said])


def _check_step(run: CheckedRun, stored: RunRecord, folder: RunFolder) -> None:
    run.survey.raise_if_all_damaged()
    step, num_steps = run.survey.step, run.record.schedule.num_steps
    if stored.exported_step and not step:
        raise InputError(
            f"The finished run in {folder.path} has no checkpoint left to go on from.\n"
            f"Train its model in a new folder, with --model {folder.path}."
        )
    if num_steps < step:
        raise InputError(
            f"The run is to end at step {num_steps:,}, but it has reached {step:,}.\nGive --max-steps {step} or more."
        )
    if step and folder.checkpoints.at(step).manifest().data_fingerprint != stored.data.fingerprint:
        raise InputError(f"{folder.checkpoints.at(step).path} is of a run on other data.\nMove it out of the folder.")


def _check_data(run: CheckedRun, given: RunConfig, folder: RunFolder, vocabulary: Vocabulary, show: Show) -> None:
    """The folder has its own tokens. The files are read only to notice that the user now means other data."""
    record = run.record
    settings = record.settings
    paths = [*settings.train_file, *filter(None, [settings.validation_file])]
    if settings.dataset and Path(settings.dataset).is_absolute():
        paths.append(Path(settings.dataset))
    has_own_tokens = record.data.is_stored_in(folder.inputs)
    is_given = any(map(given.is_given, JUDGED_BY_TOKENS))
    if has_own_tokens and (not all(map(Path.exists, paths)) or (settings.dataset and not is_given)):
        if gone := [str(path) for path in paths if not path.exists()]:
            run.warnings.append(f"{', '.join(gone)} cannot be found, so the run goes on with its own copy of the data.")
        stored = {name: getattr(folder.read().settings, name) for name in sorted(JUDGED_BY_TOKENS)}
        run.warnings += [
            f"{flag(name)} has no effect on the run's own copy."
            for name, value in stored.items()
            if getattr(settings, name) != value and given.is_given(name)
        ]
        record.settings = settings.model_copy(update=stored)
        return

    faults = Faults()
    sources = find_sources(settings, faults)
    faults.raise_if_any()
    data = prepare_data(settings, sources, Outline(record.model.name, record.model.config), vocabulary, show)
    if data.summary.fingerprint != record.data.fingerprint:
        names = ", ".join(source.name for source in sources.training + sources.held_out)
        raise InputError(
            f"The data has changed: {names} is not what the run in {folder.path} was training on.\n"
            f"To continue on the old data, restore the file or move it away. {way_on(folder.path)}"
        )
    if not has_own_tokens:
        run.token_caches = data.token_caches
