"""The files of a run folder. Ranks report through them, and whoever talks to the user reads them."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from ds_finetune.models.files import WEIGHT_FILES
from ds_finetune.runs.record import RunRecord

# Left over from another model, any of these could be loaded in place of ours or mixed with it.
MODEL_FILES = (
    *WEIGHT_FILES,
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.metrics_file = path / "metrics.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.logs = path / "logs"
        self.launcher_log = self.logs / "launcher.log"
        self.staged_export = path / "export.partial"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def read(self) -> RunRecord:
        return RunRecord.model_validate_json(self.record_file.read_bytes())

    def start(self, record: RunRecord) -> None:
        """Clears an earlier run's reports. Its model stays until the new one has passed its check."""
        self.logs.mkdir(exist_ok=True)
        for stale in [*self.logs.glob("rank-*.log"), self.samples_file]:
            stale.unlink(missing_ok=True)
        shutil.rmtree(self.staged_export, ignore_errors=True)
        self.staged_export.mkdir()
        self.metrics_file.write_text("")
        self._write(record)

    def update(self, **changes: Any) -> bool:
        """Changes a running run's record. Returns False if it had ended, so the first failure is the one kept."""
        with FileLock(self.logs / ".record.lock"):
            record = self.read()
            if record.state == "running":
                self._write(record.model_copy(update=changes))
            return record.state == "running"

    def fail(self, message: str) -> bool:
        try:
            return self.update(state="failed", activity=None, error=message)
        except OSError:  # a full disk must not hide the message as well
            return True

    def publish_export(self) -> None:
        staged = {path.name for path in self.staged_export.iterdir()}
        for name in staged:
            (self.staged_export / name).replace(self.path / name)
        for name in set(MODEL_FILES) - staged:
            (self.path / name).unlink(missing_ok=True)
        self.staged_export.rmdir()

    def _write(self, record: RunRecord) -> None:
        temporary = self.logs / ".run.json.partial"
        temporary.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
        temporary.replace(self.record_file)


def append_line(path: Path, values: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    values = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(values) + "\n")


class LineReader:
    """Follows a JSON Lines file that another process is appending to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset_bytes = 0

    def new_lines(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset_bytes += sum(map(len, lines))
        return [json.loads(line) for line in lines]
