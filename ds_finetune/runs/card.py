"""The model card: README.md, beside an exported model."""

import json
from pathlib import PurePath
from typing import Any

from ds_finetune.runs.header import describe_tuning
from ds_finetune.runs.record import ModelRecord, RunRecord
from ds_finetune.units import counted


def model_card(model: ModelRecord, step: int, record: RunRecord | None, metrics: list[dict[str, Any]]) -> str:
    """A checkpoint that was copied out of its run has no record."""
    is_folder = PurePath(model.name).is_absolute()
    base = PurePath(model.name).name if is_folder else model.name  # the card may be published, and a path is private
    facts = {"Base model": base, "Trained": f"{describe_tuning(model)}, for {counted(step, 'update')}"}
    if record:
        settings, data = record.settings, record.data.training
        facts["Data"] = (
            f"{', '.join(PurePath(source.name).name for source in data.sources)}: "
            f"{counted(data.num_documents, 'document')}, {counted(data.num_targets, 'target token')}"
        )
        facts["Settings"] = (
            f"{settings.global_batch_size} rows of {record.data.block_size} tokens an update, {record.plan.precision}, "
            f"AdamW at {record.schedule.peak_learning_rate:g} ({record.schedule.decay}), seed {settings.seed}"
        )
    losses = {line["step"]: line["eval_loss"] for line in metrics if line.get("eval_loss") is not None}
    if step in losses:
        facts["Held-out loss"] = f"{losses[step]:.4f} a token" + (f", from {losses[0]:.4f}" if 0 in losses else "")
    # Indented as code, so that no name in it is read as Markdown.
    table = "".join(f"    {label:<15}{' '.join(value.split())}\n" for label, value in facts.items())
    metadata = "" if is_folder else f"base_model: {json.dumps(base)}\n"
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{metadata}---\n\n"
        f"# A GPT-2 model fine-tuned with ds-finetune\n\n{table}\n## How to prompt it\n\n{_prompting(model)}"
    )


def _prompting(model: ModelRecord) -> str:
    how, flags, prompt = {
        "text": ("It continues a text that follows the start token.", '--prompt "..."', "<|endoftext|>..."),
        "pairs": (
            "Give it a prompt and then the separator. It answers, and stops at the end token.",
            '--prompt "..."',
            f"...{model.data_format.separator}",
        ),
        "proteins": (
            "It writes residues in lines of 60. A sequence is whole only if it reaches the end token.",
            "--num-samples 10 --output designs.fasta",
            "<|endoftext|>\n",
        ),
    }[model.data_format.kind]
    return (
        f"{how}\n\n    ds-finetune generate FOLDER {flags}\n\nWith transformers:\n\n"
        f'    pipeline("text-generation", "FOLDER")({json.dumps(prompt)}, max_new_tokens=200)\n'
    )
