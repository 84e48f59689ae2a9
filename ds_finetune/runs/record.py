"""`run.json`: all that was decided about a run, and how it stands."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from ds_finetune.config import RunConfig
from ds_finetune.data.preparation import DataSummary
from ds_finetune.errors import InputError
from ds_finetune.models.files import ModelFiles, digest_of
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import DataFormat, Tuning
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.schedule import Schedule
from ds_finetune.runs.measurement import Peaks

FORMAT_VERSION = 1

# What a supervisor can recover from.
Mishap = Literal["gpu_memory", "host_memory", "crash"]


class ModelRecord(BaseModel):
    name: str
    config: dict[str, Any]  # as it will be exported
    num_pretrained_tokens: int  # the embedding's rows beyond these are new
    tuning: Tuning = Tuning()
    data_format: DataFormat = DataFormat()
    weights_digest: str | None = None  # of the pretrained files, where a checkpoint depends on them

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.config)

    def weight_files(self) -> tuple[Path, ...]:
        """The pretrained model's, after downloading them if need be."""
        paths = ModelFiles(self.name).weight_files()
        if self.weights_digest and digest_of(paths) != self.weights_digest:
            raise InputError(
                f"The weights of {self.name} are not the ones that this run keeps frozen.\n"
                "Restore them, or give `ds-finetune resume` their new place with --model."
            )
        return paths


class Start(BaseModel):
    """One start of the ranks. Nothing here carries over to the next."""

    step: int = 0  # of the checkpoint to go on from
    weight_files: tuple[Path, ...] = ()  # the pretrained model's, if they are needed
    deadline_unix_seconds: float | None = None
    unix_seconds: float | None = None
    host: str | None = None  # the first rank's
    slurm_job: str | None = None


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    run_id: str
    state: Literal["running", "stopped", "done", "failed"] = "running"
    activity: str | None = None  # what a running run is busy with, when that is not an update
    error: str | None = None
    mishap: Mishap | None = None
    stop_reason: str | None = None  # on a running run, a request to stop
    # Counted, so that a start that is being prepared notices them.
    num_stop_requests: int = 0
    num_adjustments: int = 0
    exported_step: int | None = None
    mirrored_step: int | None = None
    start: Start = Start()
    settings: RunConfig
    model: ModelRecord
    data: DataSummary
    schedule: Schedule
    plan: Plan
    estimate: Estimate
    measured: Peaks | None = None
    ds_file_values: dict[str, Any]  # those of the --ds file that go to DeepSpeed as they are
    deepspeed_config: dict[str, Any]
    versions: dict[str, str | None]

    @property
    def is_exported(self) -> bool:
        return self.exported_step == self.schedule.num_steps

    def asked_to_stop(self) -> Self:
        return self.model_copy(
            update={"stop_reason": "`ds-finetune stop`", "num_stop_requests": self.num_stop_requests + 1}
        )

    def adjusted(self, learning_rate: float) -> Self:
        schedule = self.schedule.with_peak(learning_rate)
        return self.model_copy(update={"schedule": schedule, "num_adjustments": self.num_adjustments + 1})


def installed_versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a folder on the path
            return None

    return {name: version(name) for name in ("ds-finetune", "deepspeed", "torch", "transformers")}
