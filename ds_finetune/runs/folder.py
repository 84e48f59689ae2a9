"""The files of a run folder. Ranks report through them, and whoever talks to the user reads them."""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock
from pydantic import ValidationError

from ds_finetune.errors import InputError
from ds_finetune.models.files import WEIGHT_FILES, ModelFiles
from ds_finetune.models.tuning import FORMAT_FILE, KNOWN_SEQUENCES_FILE
from ds_finetune.models.vocabulary import Vocabulary
from ds_finetune.runs.checkpoints import Checkpoints
from ds_finetune.runs.files import append_line, clear_partial, read_lines, refuse_newer_format, replace_text, sync
from ds_finetune.runs.record import FORMAT_VERSION, Mishap, RunRecord

# Left over from another model, any of these could be loaded in place of ours or mixed with it.
MODEL_FILES = (
    *WEIGHT_FILES,
    FORMAT_FILE,
    KNOWN_SEQUENCES_FILE,
    "README.md",
    "adapter/adapter_config.json",
    "adapter/adapter_model.safetensors",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
EventKind = Literal["save", "resume", "restart", "adjust", "stop", "mirror", "warning"]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.metrics_file = path / "metrics.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.events_file = path / "events.jsonl"
        self.inputs = path / "inputs"  # the tokenizer and the tokens, so that the folder is all that a resume needs
        self.tokenizer = self.inputs / "tokenizer"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.logs = path / "logs"
        self.launcher_log = self.logs / "launcher.log"
        self.heartbeat_file = self.logs / ".heartbeat"
        self.staged_export = path / ".export.partial"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def holds_a_run(self) -> bool:
        try:
            return "ds-finetune" in json.loads(self.record_file.read_bytes())["versions"]
        except (OSError, ValueError, KeyError, TypeError):
            return bool(self.checkpoints.all())

    def read(self) -> RunRecord:
        try:
            return parse_record(self.record_file.read_bytes(), self.record_file)
        except OSError as error:
            raise InputError(
                f"{self.path} is not a run folder: {self.record_file.name}: {error.strerror}.\n"
                "Give the folder that `ds-finetune train` named."
            ) from None

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.open(ModelFiles(str(self.tokenizer.absolute())), {})

    def begin(self, record: RunRecord) -> None:
        """Goes back to the step that `record` starts from. An earlier model stays until the new one is checked."""
        self.logs.mkdir(exist_ok=True)
        self.heartbeat_file.unlink(missing_ok=True)
        clear_partial(self.path)
        clear_partial(self.checkpoints.path)
        for path in (self.metrics_file, self.samples_file):
            kept = [line for line in read_lines(path) if record.start.step and line["step"] <= record.start.step]
            if kept or path.exists() or path == self.metrics_file:
                replace_text(path, "".join(json.dumps(line) + "\n" for line in kept))
        with self._record_lock():
            self._write(self._with_later_requests(record))

    def forget_earlier_run(self) -> None:
        for folder in (self.checkpoints.path, self.inputs):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (*self.logs.glob("rank-*.log"), self.events_file):
            path.unlink(missing_ok=True)

    def change(self, changed: Callable[[RunRecord], RunRecord | None]) -> bool:
        """Reads, changes and writes the record as one step. Returns False if `changed` gave None."""
        with self._record_lock():
            if record := changed(self.read()):
                self._write(record)
            return record is not None

    def update(self, **changes: Any) -> bool:
        """Changes a running run's record. Returns False if it had ended."""
        return self.change(lambda record: record.model_copy(update=changes) if record.state == "running" else None)

    def report_failure(self, message: str, mishap: Mishap | None = None) -> bool:
        """The first report is the one that is kept. Returns whether this was it."""

        def with_error(record: RunRecord) -> RunRecord | None:
            is_first = record.state == "running" and not record.error
            return record.model_copy(update={"error": message, "mishap": mishap}) if is_first else None

        try:
            return self.change(with_error)
        except OSError:  # a full disk must not hide the message as well
            return True

    def fail(self, message: str) -> bool:
        try:
            return self.update(state="failed", activity=None, error=message)
        except OSError:
            return True

    def note(self, kind: EventKind, step: int, message: str) -> None:
        """For the user, now on the screen and later in events.jsonl."""
        with suppress(OSError):
            append_line(
                self.events_file, {"time": round(time.time(), 3), "step": step, "kind": kind, "message": message}
            )

    def last_step(self) -> int:
        return max((line["step"] for line in read_lines(self.metrics_file)), default=0)

    def publish_export(self) -> None:
        staged = [name for name in MODEL_FILES if (self.staged_export / name).exists()]
        for name in reversed(staged):  # the weights last, as they are what marks a model
            sync(self.staged_export / name)
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staged_export / name).replace(self.path / name)
        for name in set(MODEL_FILES) - set(staged):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.staged_export)
        sync(self.path)

    def _with_later_requests(self, record: RunRecord) -> RunRecord:
        """Verifying a checkpoint takes minutes, in which someone may have stopped or adjusted the run."""
        with suppress(InputError):  # there is no record yet
            if (stored := self.read()).run_id == record.run_id:
                if stored.num_stop_requests > record.num_stop_requests:
                    record = record.asked_to_stop()
                if stored.num_adjustments > record.num_adjustments:
                    record = record.adjusted(stored.schedule.peak_learning_rate)
        return record

    def _record_lock(self) -> BaseFileLock:
        self.logs.mkdir(exist_ok=True)
        return FileLock(self.logs / ".record.lock")

    def _write(self, record: RunRecord) -> None:
        replace_text(self.record_file, record.model_dump_json(indent=2) + "\n")


def parse_record(content: bytes, place: object) -> RunRecord:
    try:
        values = json.loads(content)
        refuse_newer_format(values, FORMAT_VERSION, place)
        return RunRecord.model_validate(values)
    except (ValidationError, ValueError):
        raise InputError(
            f"{place} is damaged, or is not a run of ds-finetune.\nRestore it. Or take the model out of a "
            "checkpoint with `ds-finetune export`, and train that in a new folder."
        ) from None
