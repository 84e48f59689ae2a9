"""What the ranks tell the user. Only the first rank writes, and a full disk does not stop it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ds_finetune.runs.files import append_line
from ds_finetune.runs.folder import EventKind, RunFolder
from ds_finetune.training.ranks import Ranks


class Reporter:
    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self._folder = folder if ranks.is_first else None

    @contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        self._set_activity(activity)
        yield
        self._set_activity(None)

    def metrics(self, values: dict[str, Any]) -> None:
        """This one does fail on a full disk, as a resume would otherwise find updates missing."""
        if self._folder:
            append_line(self._folder.metrics_file, values)

    def sample(self, values: dict[str, Any]) -> None:
        if self._folder:
            with suppress(OSError):
                append_line(self._folder.samples_file, values)

    def note(self, kind: EventKind, step: int, message: str) -> None:
        if self._folder:
            self._folder.note(kind, step, message)

    def beat(self) -> None:
        """Shows that the ranks are not stalled."""
        if self._folder:
            with suppress(OSError):
                self._folder.heartbeat_file.touch()

    def _set_activity(self, activity: str | None) -> None:
        self.beat()
        if self._folder:
            with suppress(OSError):
                self._folder.update(activity=activity)
