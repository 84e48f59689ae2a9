"""`run.json`: all that was decided about a run, and how it stands."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ds_finetune.config import RunConfig
from ds_finetune.data.preparation import DataSummary
from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.plan import Plan
from ds_finetune.planning.schedule import Schedule
from ds_finetune.runs.measurement import Peaks

FORMAT_VERSION = 1


class ModelRecord(BaseModel):
    name: str
    config: dict[str, Any]  # as it will be exported
    weight_files: tuple[Path, ...]
    num_pretrained_tokens: int  # the embedding's rows beyond these are new

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.config)


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    state: Literal["running", "done", "failed"] = "running"
    activity: str | None = None  # what a running run is busy with, when that is not an update
    error: str | None = None
    settings: RunConfig
    sample_prompt: str | None
    model: ModelRecord
    data: DataSummary
    schedule: Schedule
    plan: Plan
    estimate: Estimate
    measured: Peaks | None = None
    deepspeed_config: dict[str, Any]
    versions: dict[str, str | None]


def installed_versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a folder on the path
            return None

    return {name: version(name) for name in ("ds-finetune", "deepspeed", "torch", "transformers")}
