"""The training loop."""

from dataclasses import asdict
from typing import Any

from ds_finetune.data.batches import Batches
from ds_finetune.data.dataset import Dataset
from ds_finetune.runs.folder import RunFolder, append_line
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Engine
from ds_finetune.training.health import Health
from ds_finetune.training.ranks import Ranks


class Reporter:
    """Writes to the run folder on the first rank, and does nothing on the others."""

    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self._folder = folder if ranks.is_first else None

    def activity(self, activity: str | None) -> None:
        if self._folder:
            self._folder.update(activity=activity)

    def metrics(self, values: dict[str, Any]) -> None:
        if self._folder:
            append_line(self._folder.metrics_file, values)


def run_updates(engine: Engine, dataset: Dataset, record: RunRecord, reporter: Reporter) -> None:
    schedule = record.schedule
    batches = Batches(dataset.training, record.settings.global_batch_size, record.settings.seed)
    health = Health(record.plan.precision, schedule.num_steps)

    def evaluate(step: int) -> None:
        if len(dataset.held_out):
            loss = engine.evaluate(dataset.held_out)
            reporter.metrics({"step": step, "eval_loss": loss, "eval_tokens": dataset.held_out.num_targets})
            health.check_held_out_loss(step, loss)

    reporter.activity("Measuring the held-out loss" if len(dataset.held_out) else None)
    evaluate(0)
    reporter.activity(None)
    for step in range(1, schedule.num_steps + 1):
        update = engine.update(batches.at(step), step, schedule.learning_rate_at(step))
        reporter.metrics(asdict(update))
        health.check_update(update)
        if schedule.evaluates_at(step):
            evaluate(step)
