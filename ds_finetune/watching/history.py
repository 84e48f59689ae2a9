"""All that a run has written down so far."""

from dataclasses import dataclass
from typing import Any, Self

from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord

Line = dict[str, Any]
Curve = list[tuple[int, float]]  # by step


@dataclass(frozen=True)
class History:
    folder: RunFolder
    record: RunRecord
    updates: list[Line]
    held_out: Curve
    events: list[Line]
    samples: list[Line]

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        record, lines = folder.read(), read_lines(folder.metrics_file)
        updates = [line for line in lines if "loss" in line]
        events, samples = read_lines(folder.events_file), read_lines(folder.samples_file)
        return cls(folder, record, updates, _curve(lines, "eval_loss"), events, samples)

    @property
    def step(self) -> int:
        return int(self.updates[-1]["step"]) if self.updates else 0

    def curve(self, field: str) -> Curve:
        """Without the values that were not finite, or that an older release did not record."""
        return _curve(self.updates, field)


def _curve(lines: list[Line], field: str) -> Curve:
    return [(line["step"], line[field]) for line in lines if line.get(field) is not None]
