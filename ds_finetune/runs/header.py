"""What a run is about to do: the model, the data counts and the plan."""

from collections.abc import Iterator

from ds_finetune.data.documents import counted
from ds_finetune.data.preparation import DataSummary, SplitSummary
from ds_finetune.planning.plan import Plan
from ds_finetune.runs.record import RunRecord

OFFLOADS = {
    "none": "no offload",
    "optimizer": "optimizer offloaded",
    "all": "optimizer and weights offloaded",
}


def header_rows(record: RunRecord) -> Iterator[tuple[str, str]]:
    shape, schedule, plan = record.model.shape, record.schedule, record.plan
    yield (
        "Model",
        f"{record.model.name}: {shape.num_parameters:,} parameters, {counted(shape.num_layers, 'layer')}",
    )
    yield from data_rows(record.data)
    warmup = f" after a warm-up of {schedule.num_warmup_steps:,}" if schedule.num_warmup_steps else ""
    num_rows = min(record.settings.global_batch_size, record.data.training.num_rows)
    yield (
        "Learning",
        f"{counted(schedule.num_steps, 'update')} of up to {counted(num_rows, 'row')} "
        f"({schedule.num_steps / schedule.steps_per_epoch:.3g} x the data)\n"
        f"rate {schedule.peak_learning_rate:g}, {schedule.decay}{warmup}",
    )
    yield (
        "Plan",
        f"{_hardware(plan)}, {plan.precision}, ZeRO stage {plan.zero_stage}, {OFFLOADS[plan.offload]}\n"
        f"micro-batch {plan.micro_batch_size}, accumulation {plan.gradient_accumulation_steps}, "
        f"{plan.checkpointed_layers} of {shape.num_layers} layers recomputed",
    )


def data_rows(data: DataSummary) -> Iterator[tuple[str, str]]:
    yield "Data", _describe(data.training, data.block_size)
    yield "Held out", _describe(data.held_out, data.block_size) if data.held_out.num_rows else "nothing"


def _describe(split: SplitSummary, block_size: int) -> str:
    counts = (
        f"{counted(split.num_documents, 'document')}, {counted(split.num_targets, 'target')}, "
        f"{counted(split.num_rows, 'row')} of {block_size} ({split.padding_share:.1%} padding)"
    )
    return "\n".join([*(f"{source.name} ({source.kind})" for source in split.sources), counts])


def _hardware(plan: Plan) -> str:
    if plan.device == "cuda":
        return f"{plan.num_ranks} x {plan.device_name}"
    return "1 CPU process" if plan.num_ranks == 1 else f"{plan.num_ranks} CPU processes"
