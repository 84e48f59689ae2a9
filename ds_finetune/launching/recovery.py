"""What to try after the ranks have failed."""

from dataclasses import replace
from typing import Any

from ds_finetune.errors import Faults
from ds_finetune.launching.checked import planned_fields
from ds_finetune.launching.resuming import request_of
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import find_hardware
from ds_finetune.planning.nodes import LaunchedRanks
from ds_finetune.planning.replanning import leaner_than
from ds_finetune.runs.record import Mishap, RunRecord

NOTHING_LEANER = "No plan needs less. Use a smaller --block-size or model, or free some memory."


def leaner_fields(record: RunRecord, mishap: Mishap, launched: LaunchedRanks | None = None) -> dict[str, Any] | None:
    """The record's fields for a plan that needs less of the memory that ran out."""
    plan = record.plan
    hardware = replace(
        find_hardware(record.settings, Faults(), launched, to_run=True),
        # As they were before our own ranks took their share.
        gpu_bytes=record.estimate.gpu.capacity_bytes or None,
        host_bytes=record.estimate.host.capacity_bytes or 0,
        disk_bytes=None,
        ranks_per_node=plan.ranks_per_node,
        num_nodes=plan.num_nodes,
        num_missing_ranks=plan.ranks_per_node * plan.num_nodes - plan.num_ranks,
    )
    request = request_of(record, DeepSpeedFile(record.ds_file_values), hardware)
    estimate = leaner_than(plan, request, "gpu" if mishap == "gpu_memory" else "host")
    return planned_fields(request, estimate) if estimate else None


def flags_to_try(record: RunRecord, mishap: Mishap, launched: LaunchedRanks) -> str:
    fields = leaner_fields(record, mishap, launched)
    if not fields:
        return NOTHING_LEANER
    plan = fields["plan"]
    is_against_file = record.settings.ds and (plan.zero_stage, plan.offload) != (
        record.plan.zero_stage,
        record.plan.offload,
    )
    return f"Run it again{' without --ds and' * bool(is_against_file)} with: {' '.join(plan.flags)}"
