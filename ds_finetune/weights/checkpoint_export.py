"""Makes a model folder of a checkpoint, with no engine and no GPU."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ds_finetune.config import Precision
from ds_finetune.errors import InputError, TrainingError
from ds_finetune.models.base import Pretrained
from ds_finetune.runs.card import model_card
from ds_finetune.runs.checkpoint import MANIFEST_NAME, Checkpoint, Damaged, Manifest
from ds_finetune.runs.checkpoints import best_step
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from ds_finetune.weights.export import reload_checked, write_model
from ds_finetune.weights.merging import MergedWeights
from ds_finetune.weights.pretrained import PretrainedWeights
from ds_finetune.weights.tensor_files import DTYPES, TensorReader


@dataclass(frozen=True)
class SoundCheckpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path, *, best: bool = False) -> Self:
        """Of a run folder, the newest checkpoint or the best."""
        checkpoints = RunFolder(path).checkpoints
        if best and (step := best_step(checkpoints.eval_losses())) is None:
            raise InputError(f"{path} has no checkpoint with a held-out loss.\nGive a run folder, or leave --best out.")
        if checkpoints.all():
            path = checkpoints.at(step if best and step else checkpoints.newest_step()).path
        elif not (path / MANIFEST_NAME).exists():
            raise InputError(f"{path} is not a checkpoint.\nGive a folder such as RUN/checkpoints/step-000120, or RUN.")
        try:
            return cls(path, Checkpoint(path).verified())
        except Damaged as how:
            raise InputError(f"{path} is damaged: {how}.\nTake another checkpoint.") from None

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.absolute().parent.parent)

    def weights(self) -> MergedWeights:
        model, stored = self.manifest.model, TensorReader(self.path / name for name in self.manifest.files)
        pretrained = PretrainedWeights(model, model.weight_files()) if model.tuning.is_partial else None
        return MergedWeights(model, stored.read, pretrained)

    def export(self, target: RunFolder, precision: Precision) -> None:
        model, step, record = self.manifest.model, self.manifest.step, None
        with suppress(InputError):  # an export is the way out of a folder whose record is lost
            record = self.run.read()
        metrics = [*read_lines(self.run.metrics_file), {"step": step, "eval_loss": self.manifest.eval_loss}]
        card = model_card(model, step, record, metrics)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                tokenizer = self.tokenizer_folder(Path(scratch))
                checksums = write_model(target.staged_export, model, tokenizer, self.weights(), card, DTYPES[precision])
            reload_checked(target.staged_export, checksums)
            target.publish_export()
        except OSError as error:
            raise TrainingError(
                f"{target.path}: {error.strerror}.\nFree some space, or choose another folder."
            ) from None
        finally:
            shutil.rmtree(target.staged_export, ignore_errors=True)

    def tokenizer_folder(self, scratch: Path) -> Path:
        """Its run's, or for a checkpoint that was copied out of it, the pretrained model's."""
        if self.run.tokenizer.is_dir():
            return self.run.tokenizer
        vocabulary = Pretrained.open(self.manifest.model.name).vocabulary
        vocabulary = vocabulary.with_separator_token() if self.manifest.adds_separator_token else vocabulary
        vocabulary.save(scratch, num_positions=self.manifest.model.shape.num_positions)
        self.manifest.model.data_format.save(scratch)
        return scratch
