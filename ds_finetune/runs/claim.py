"""Choosing a run's folder, without overwriting what is there."""

import itertools
import os
import time
from pathlib import Path

from ds_finetune.config import DEFAULT_RUNS_FOLDER, RunConfig
from ds_finetune.errors import InputError
from ds_finetune.models.files import WEIGHT_FILES
from ds_finetune.planning.host import nearest_existing
from ds_finetune.runs.files import PARTIAL_SUFFIX, unwritable
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.locks import LEADER_LOCK, RANKS_LOCK

OTHER_FOLDER = "Choose another folder with --output-dir"


def check_writable(path: Path) -> None:
    existing = nearest_existing(path)
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so the run cannot go in {path}.\n{OTHER_FOLDER}.")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"You may not write to {existing}.\n{OTHER_FOLDER}.")


def check_free_for_a_new_run(config: RunConfig) -> None:
    path = config.output_dir or DEFAULT_RUNS_FOLDER
    check_writable(path)
    if config.model and Path(config.model).expanduser().resolve() == path.resolve():
        raise InputError(f"--output-dir {path} is the folder of the model to start from.\n{OTHER_FOLDER}.")
    names = other_files(path) if config.output_dir else set()
    has_model = bool(names & set(WEIGHT_FILES))
    _check_nothing_is_lost(config, RunFolder(path), names, has_model)
    # A run of ours that saved nothing has nothing to lose, so the corrected command may reuse its folder.
    if names and not config.overwrite_output_dir and (has_model or not RunFolder(path).holds_a_run()):
        raise InputError(
            f"{path} already holds {'a model' if has_model else 'other files'}.\n"
            f"{OTHER_FOLDER}, or pass --overwrite-output-dir."
        )


def _check_nothing_is_lost(config: RunConfig, folder: RunFolder, names: set[str], has_model: bool) -> None:
    """Even when asked to overwrite, a run replaces only a run's or a model's files."""
    cleared = (folder.inputs, folder.checkpoints.path)
    in_the_way = names & {*(path.name for path in cleared), *([] if has_model else ["README.md"])}
    if in_the_way and not folder.holds_a_run():
        raise InputError(f"{folder.path} already holds {min(in_the_way)}, which a run would replace.\n{OTHER_FOLDER}.")
    for source in map(Path, filter(None, [*config.train_file, config.validation_file, config.model])):
        if config.output_dir and any(source.resolve().is_relative_to(path.resolve()) for path in cleared):
            raise InputError(f"{source} lies in a folder that the run would clear.\n{OTHER_FOLDER}.")


def other_files(path: Path) -> set[str]:
    """The names in a folder, but for those that a start leaves before it has a record."""
    names = {child.name for child in path.iterdir()} if path.is_dir() else set()
    ours = {LEADER_LOCK, RANKS_LOCK, "lost+found"}
    if LEADER_LOCK in names:
        ours |= {"logs", "metrics.jsonl"}
    return {name for name in names - ours if not name.endswith(PARTIAL_SUFFIX)}


def dated_name(label: str) -> str:
    return f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"


def fresh_folder(label: str) -> Path:
    stem = dated_name(label)
    for attempt in itertools.count(1):
        path = DEFAULT_RUNS_FOLDER / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(path, error) from None
        break
    return path
