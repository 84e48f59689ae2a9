"""What a run is about to do: the model, the data counts and the plan."""

from collections.abc import Iterator

from ds_finetune.data.preparation import DataSummary, SplitSummary
from ds_finetune.runs.record import RunRecord
from ds_finetune.runs.verdict import describe_time, memory_summary
from ds_finetune.units import counted


def header_rows(record: RunRecord, first_step: int) -> Iterator[tuple[str, str]]:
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
    yield "Plan", plan.describe(shape.num_layers)
    yield "Memory", memory_summary(record.estimate)
    yield "Time", describe_time(record.estimate, max(1, schedule.num_steps - first_step))


def data_rows(data: DataSummary) -> Iterator[tuple[str, str]]:
    yield "Data", _describe(data.training, data.block_size)
    yield "Held out", _describe(data.held_out, data.block_size) if data.held_out.num_rows else "nothing"


def _describe(split: SplitSummary, block_size: int) -> str:
    counts = (
        f"{counted(split.num_documents, 'document')}, {counted(split.num_targets, 'target')}, "
        f"{counted(split.num_rows, 'row')} of {block_size} ({split.padding_share:.1%} padding)"
    )
    return "\n".join([*(f"{source.name} ({source.kind})" for source in split.sources), counts])
