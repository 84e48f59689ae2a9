"""What the checks of a new run and of a resumed one have in common."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from ds_finetune.config import RunConfig
from ds_finetune.data.preparation import PreparedData
from ds_finetune.data.prompts import prompt_ids
from ds_finetune.errors import DoesNotFitError, Faults
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import DataFormat
from ds_finetune.models.vocabulary import Vocabulary
from ds_finetune.planning.advice import remedies, shortages
from ds_finetune.planning.estimate import Estimate
from ds_finetune.planning.hardware import CORES_PER_DESCRIBED_GPU, Hardware, find_hardware
from ds_finetune.planning.memory.activations import SAMPLE_PROMPT_TOKENS
from ds_finetune.planning.nodes import LaunchedRanks
from ds_finetune.planning.request import Request
from ds_finetune.planning.search import find_plan
from ds_finetune.runs.checkpoints import Survey
from ds_finetune.runs.record import RunRecord


@dataclass(frozen=True)
class Invocation:
    """How the command was started."""

    console: Console
    launched: LaunchedRanks | None = None
    is_dry: bool = False
    only_resumes: bool = False
    is_for_a_cluster: bool = False  # then it is dry too, and the job will ask for the host memory that it needs
    unix_seconds: float = field(default_factory=time.time)

    def hardware(self, config: RunConfig, faults: Faults) -> Hardware:
        if self.is_for_a_cluster:
            hardware = find_hardware(config, faults, to_run=False)
            num_cores = CORES_PER_DESCRIBED_GPU * hardware.ranks_per_node
            return replace(hardware, host_bytes=config.host_memory, num_cores=num_cores)
        describes_another_machine = self.is_dry and bool(config.gpu or config.nodes)
        return find_hardware(config, faults, self.launched, to_run=not describes_another_machine)


@dataclass
class CheckedRun:
    record: RunRecord
    warnings: list[str]
    new_data: PreparedData | None = None  # None where the run is resumed
    token_caches: dict[str, Path] = field(default_factory=dict)  # to copy into the folder, by digest
    survey: Survey = field(default_factory=Survey)
    resumption: list[str] = field(default_factory=list)  # where it goes on from, and what has changed
    is_locked: bool = False


def check_sample_prompts(
    config: RunConfig, data_format: DataFormat, vocabulary: Vocabulary, shape: ModelShape, faults: Faults
) -> None:
    most_tokens = min(SAMPLE_PROMPT_TOKENS, shape.num_positions - 1)
    for prompt in config.sample_prompt:
        with faults.collecting():
            if (num_tokens := len(prompt_ids(prompt, data_format, vocabulary))) > most_tokens:
                faults.add(f"A --sample-prompt has {num_tokens:,} tokens.\nShorten it to {most_tokens}.")


def plan_or_refuse(request: Request, warnings: list[str]) -> Estimate:
    answer = find_plan(request)
    if not answer.best.fits:
        if not request.config.ignore_estimate:
            lines = [f"This run does not fit on {answer.best.plan.describe_hardware()}.", *shortages(answer.best)]
            lines.append("Any of these would do, or pass --ignore-estimate to try anyway:")
            raise DoesNotFitError("\n".join([*lines, *(f"- {remedy}" for remedy in remedies(request, answer))]))
        warnings += shortages(answer.best)
    return answer.best


def planned_fields(request: Request, estimate: Estimate) -> dict[str, Any]:
    """A record's."""
    return {
        "plan": estimate.plan,
        "estimate": estimate,
        "ds_file_values": request.ds_file.passed_on,
        "deepspeed_config": request.deepspeed_config(estimate.plan),
    }
