"""Saves the engine's state as a checkpoint, and takes one up again."""

import math
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ds_finetune.errors import TrainingError
from ds_finetune.planning.host import free_disk_bytes
from ds_finetune.planning.memory.terms import FP32_BYTES
from ds_finetune.runs.checkpoint import MANIFEST_NAME, MOMENTS, Checkpoint, Manifest, StoredFile, moment_name
from ds_finetune.runs.files import sync
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Engine
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.reporter import Reporter
from ds_finetune.units import MIB, format_gib
from ds_finetune.weights.tensor_files import TensorReader, TensorWriter

MOST_WRITERS = 8
# Left free by a save, so that the run can go on writing its metrics and its record.
SPARE_DISK_BYTES = 4 * MIB

Entry = tuple[str, str | None]  # a parameter's name, and a moment or None for its weight


def load_checkpoint(engine: Engine, checkpoint: Checkpoint, ranks: Ranks) -> None:
    """Its checksums have been verified. Only the first rank reads."""
    manifest = checkpoint.manifest()
    stored = TensorReader(checkpoint.path / name for name in manifest.files) if ranks.is_first else None
    entries = _entries(engine)
    if stored and stored.shapes != {key: list(engine.state.shapes[name]) for key, (name, _) in entries.items()}:
        raise TrainingError(f"{checkpoint.path} is of another model than this run's.\nMove it out of the run folder.")
    for key, (name, moment) in entries.items():
        engine.state.set(name, stored.read(key) if stored else None, moment)
    engine.state.adam_step = manifest.adam_step
    engine.loss_scaler_state = manifest.loss_scaler


class Saver:
    """A save that fails leaves the earlier checkpoints as they were, and training goes on."""

    def __init__(self, engine: Engine, folder: RunFolder, record: RunRecord, ranks: Ranks, reporter: Reporter) -> None:
        self._engine = engine
        self._folder = folder
        self._record = record
        self._ranks = ranks
        self._reporter = reporter
        self._error: str | None = None
        self._last_step = record.start.step
        self.last_time = time.monotonic()

    def save(self, step: int, eval_loss: float | None) -> None:
        if step == self._last_step:
            return
        started, self._error = time.monotonic(), None
        with self._reporter.busy("Saving a checkpoint"):
            token = self._ranks.share(self._begin() if self._ranks.is_first else None)[0]
            if token:
                staged = self._folder.checkpoints.staging_folder(token)
                results = self._ranks.share((self._write_own_file(staged, token), self._error))
                self._error = next((error for _, error in results if error), None)
                files = {name: file for written, _ in results for name, file in written.items()}
                if self._ranks.is_first:
                    self._finish(staged, self._manifest(step, eval_loss, files))
        # Shared, so that no rank exits or saves again before this one is in place.
        if error := self._ranks.share(self._error)[0]:
            self._reporter.note("warning", step, f"Step {step} was not saved: {error}. Earlier checkpoints are kept.")
        else:
            self._last_step = step
            self._reporter.note("save", step, f"step {step}: saved in {time.monotonic() - started:.1f} s")
        self.last_time = time.monotonic()

    def _begin(self) -> str | None:
        """Returns the name that makes this save's files unlike any other's."""
        shapes = self._engine.state.shapes
        needed_bytes = FP32_BYTES * sum(math.prod(shapes[name]) for name, _ in _entries(self._engine).values())
        if (free_bytes := free_disk_bytes(self._folder.path)) < needed_bytes + SPARE_DISK_BYTES:
            self._error = f"it needs {format_gib(needed_bytes)} of disk, and {format_gib(free_bytes)} is free"
            return None
        token = secrets.token_hex(4)
        with self._noting_errors():
            self._folder.checkpoints.staging_folder(token).mkdir(parents=True)
        return None if self._error else token

    def _write_own_file(self, staged: Path, token: str) -> dict[str, StoredFile]:
        """In each round, all ranks gather one tensor for each writer. Then the writers work at the same time."""
        state, rank, entries = self._engine.state, self._ranks.rank, _entries(self._engine)
        num_writers = min(self._ranks.count, MOST_WRITERS)
        keys = sorted(entries, key=lambda key: -math.prod(state.shapes[entries[key][0]]))
        own_keys = keys[rank::num_writers] if rank < num_writers else []
        file_name, writer = f"state-{rank}-{token}.safetensors", None
        with self._noting_errors():
            if own_keys:
                writer = TensorWriter(staged / file_name, {key: state.shapes[entries[key][0]] for key in own_keys})
        for start in range(0, len(keys), num_writers):
            own: torch.Tensor | None = None
            for index, key in enumerate(keys[start : start + num_writers]):
                if index == rank:
                    own = state.get(*entries[key]).cpu()
                else:
                    state.get(*entries[key])
            # After an error this rank still joins the collectives, or the others would hang.
            with self._noting_errors():
                if writer and own is not None and not self._error:
                    writer.add(own)
            self._reporter.beat()
        with self._noting_errors():
            return {file_name: writer.finish()} if writer else {}
        return {}

    def _manifest(self, step: int, eval_loss: float | None, files: dict[str, StoredFile]) -> Manifest:
        return Manifest(
            step=step,
            adam_step=self._engine.state.adam_step,
            loss_scaler=self._engine.loss_scaler_state,
            eval_loss=eval_loss,
            model=self._record.model,
            adds_separator_token=self._record.data.adds_separator_token,
            data_fingerprint=self._record.data.fingerprint,
            files=files,
        )

    def _finish(self, staged: Path, manifest: Manifest) -> None:
        checkpoints = self._folder.checkpoints
        with self._noting_errors():
            if not self._error:
                (staged / MANIFEST_NAME).write_text(manifest.as_text())
                sync(staged / MANIFEST_NAME)
                sync(self._folder.metrics_file)
                checkpoints.publish(staged, manifest.step)
        if self._error:
            shutil.rmtree(staged, ignore_errors=True)
        else:
            with suppress(OSError):  # the next save tries again
                checkpoints.prune(self._record.settings.keep_checkpoints)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error.strerror or str(error)


def _entries(engine: Engine) -> dict[str, Entry]:
    """By the name in the file."""
    return {
        moment_name(moment, name) if moment else name: (name, moment)
        for name in engine.state.trained_names
        for moment in (None, *MOMENTS)
    }
