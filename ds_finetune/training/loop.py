"""The training loop."""

import math
from dataclasses import asdict

from ds_finetune.data.batches import Batches
from ds_finetune.data.dataset import Dataset
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.control import Control
from ds_finetune.training.engine import Engine
from ds_finetune.training.health import Diverged, Health
from ds_finetune.training.meters import Meters
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.reporter import Reporter
from ds_finetune.training.sampling import draw_samples
from ds_finetune.training.saving import Saver


class Loop:
    def __init__(self, engine: Engine, dataset: Dataset, folder: RunFolder, record: RunRecord, ranks: Ranks) -> None:
        self._engine = engine
        self._held_out = dataset.held_out
        self._batches = Batches(dataset.training, record.settings.global_batch_size, record.settings.seed)
        self._folder = folder
        self._record = record
        self._ranks = ranks
        self._reporter = Reporter(folder, ranks)
        self._meters = Meters(record, ranks)
        self._saver = Saver(engine, folder, record, ranks, self._reporter)
        self._health = Health(record.plan.precision, record.schedule.num_steps, record.start.step)
        lines = ranks.share(read_lines(folder.metrics_file) if ranks.is_first else None)[0] if record.start.step else []
        self._eval_losses: dict[int, float] = {
            line["step"]: line["eval_loss"] for line in lines or [] if line.get("eval_loss") is not None
        }

    def run(self, control: Control) -> str | None:
        """Returns why it stopped, or None if it reached the last step."""
        try:
            return self._run(control)
        except Diverged as failure:
            self._set_aside_checkpoint_of(failure.step)
            raise

    def _run(self, control: Control) -> str | None:
        schedule, first_step = self._record.schedule, self._record.start.step
        if first_step in (0, schedule.num_steps) and first_step not in self._eval_losses:
            with self._reporter.busy("Measuring the held-out loss"):
                self._evaluate(first_step)
        if not first_step:
            self._sample(0)
        for step in range(first_step + 1, schedule.num_steps + 1):
            orders = control.agreed(self._saver.last_time)
            if orders.stop_reason or orders.is_time_to_save:
                self._save(step - 1)
            if orders.stop_reason:
                return orders.stop_reason
            if orders.peak_learning_rate != schedule.peak_learning_rate:
                schedule = schedule.with_peak(orders.peak_learning_rate)
                self._reporter.note("adjust", step, f"step {step}: the peak rate is now {orders.peak_learning_rate:g}")

            batch = self._batches.at(step)
            update = self._engine.update(batch, step, schedule.learning_rate_at(step))
            self._reporter.metrics(asdict(update) | self._meters.read(batch, update))
            self._health.check_update(update)
            is_best = schedule.evaluates_at(step) and self._evaluate(step)
            if step % (self._record.settings.sample_every or schedule.eval_every) == 0 or step == schedule.num_steps:
                self._sample(step)
            if is_best or step % (self._record.settings.save_every or schedule.num_steps) == 0:
                self._save(step)
        self._save(schedule.num_steps)
        return None

    def _evaluate(self, step: int) -> bool:
        """Returns whether the held-out loss is the lowest since training began."""
        if not len(self._held_out):
            return False
        best = min((loss for earlier, loss in self._eval_losses.items() if earlier > 0), default=math.inf)
        loss = self._engine.evaluate(self._held_out)
        line = {"step": step, "eval_loss": loss, "eval_tokens": self._held_out.num_targets}
        if num_residues := self._record.data.held_out.num_residues:
            line["eval_loss_per_residue"] = loss * self._held_out.num_targets / num_residues
        self._reporter.metrics(line)
        self._health.check_held_out_loss(step, loss)
        if math.isfinite(loss):
            self._eval_losses[step] = loss
        return loss < best

    def _sample(self, step: int) -> None:
        if self._record.settings.sample_prompt:
            for sample in draw_samples(self._engine, self._folder, self._record, self._ranks):
                self._reporter.sample({"step": step, **sample})

    def _save(self, step: int) -> None:
        if not self._health.is_suspect:  # or it might push the last good checkpoint out
            self._saver.save(step, self._eval_losses.get(step))

    def _set_aside_checkpoint_of(self, step: int) -> None:
        checkpoint = self._folder.checkpoints.at(step)
        if self._ranks.is_first and checkpoint.path.exists():
            path = self._folder.checkpoints.set_aside(checkpoint, "diverged")
            self._reporter.note("warning", step, f"The weights of step {step} give no finite loss. They are in {path}.")
        self._ranks.share(None)  # so that no rank's exit cuts that short
