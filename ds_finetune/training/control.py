"""What reaches a run from outside. Signals, clocks and files differ between ranks, so the ranks agree on them."""

import time
from dataclasses import dataclass

from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.stopping import StopRequest
from ds_finetune.training.ranks import Ranks


@dataclass(frozen=True)
class Orders:
    stop_reason: str | None
    is_time_to_save: bool
    peak_learning_rate: float


class Control:
    def __init__(self, folder: RunFolder, record: RunRecord, ranks: Ranks, stop: StopRequest) -> None:
        self._folder = folder
        self._record = record
        self._ranks = ranks
        self._stop = stop

    def agreed(self, last_save_time: float) -> Orders:
        """A collective. Any rank may ask for a stop; the clocks and the folder are the first rank's."""
        record = self._folder.read() if self._ranks.is_first else self._record
        deadline = record.start.deadline_unix_seconds
        is_out_of_time = self._ranks.is_first and deadline is not None and time.time() >= deadline
        reason = record.stop_reason or self._stop.reason or ("--max-minutes" if is_out_of_time else None)
        minutes = record.settings.save_minutes
        is_time_to_save = 0 < 60 * minutes <= time.monotonic() - last_save_time
        rows = self._ranks.gather([bool(reason), is_time_to_save, record.schedule.peak_learning_rate])
        if any(row[0] for row in rows):
            reason = next(filter(None, self._ranks.share(reason)))
        return Orders(reason, bool(rows[0][1]), rows[0][2])
