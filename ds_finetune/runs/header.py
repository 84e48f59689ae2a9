"""What a run is about to do: the model, the data counts and the plan."""

from collections.abc import Iterator

from ds_finetune.data.preparation import DataSummary, PreparedData, SplitSummary
from ds_finetune.planning.memory.layout import layout_of
from ds_finetune.runs.record import ModelRecord, RunRecord
from ds_finetune.runs.verdict import describe_time, memory_summary
from ds_finetune.units import counted

EXAMPLE_TOKENS = 100


def header_rows(record: RunRecord, first_step: int) -> Iterator[tuple[str, str]]:
    shape, schedule, plan = record.model.shape, record.schedule, record.plan
    yield (
        "Model",
        f"{record.model.name}: {shape.num_parameters:,} parameters, {counted(shape.num_layers, 'layer')}"
        + f"\ntraining {describe_tuning(record.model)}" * record.model.tuning.is_partial,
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


def describe_tuning(model: ModelRecord) -> str:
    tuning = model.tuning
    frozen = [f"the first {counted(tuning.frozen_layers, 'layer')}"] * bool(tuning.frozen_layers)
    frozen += ["the embeddings"] * (tuning.frozen_embeddings and not tuning.lora_rank)
    what = f"LoRA adapters of rank {tuning.lora_rank}" if tuning.lora_rank else "all weights"
    what += f", but for {' and '.join(frozen)}" * bool(frozen)
    return f"{what} ({layout_of(model.shape, tuning).num_trained:,} parameters)"


def example_rows(data: PreparedData) -> Iterator[tuple[str, str]]:
    """The first document, with the part that is trained on marked."""
    corpus = data.corpora[0]
    first = corpus.documents[0]
    for label, start, stop in (("Given", "start", "first_target"), ("Trained", "first_target", "stop")):
        ids = corpus.tokens[first[start] : first[stop]]
        more = " [...]" if len(ids) > EXAMPLE_TOKENS else ""
        yield label, data.vocabulary.decode(ids[:EXAMPLE_TOKENS].tolist()) + more


def data_rows(data: DataSummary) -> Iterator[tuple[str, str]]:
    yield "Data", _describe(data.training, data.block_size)
    if data.training.document_tokens and data.training.num_documents > 1:
        shortest, median, longest = data.training.document_tokens
        yield "Lengths", f"{shortest:,} to {longest:,} tokens, with a median of {median:,}"
    yield "Held out", _describe(data.held_out, data.block_size) if data.held_out.num_rows else "nothing"


def _describe(split: SplitSummary, block_size: int) -> str:
    counts = (
        f"{counted(split.num_documents, 'document')}, {counted(split.num_targets, 'target')}, "
        f"{counted(split.num_rows, 'row')} of {block_size} ({split.padding_share:.1%} padding)"
    )
    return "\n".join([*(f"{source.name} ({source.kind})" for source in split.sources), counts])
