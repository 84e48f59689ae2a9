"""What a finished run gives back."""

from dataclasses import dataclass
from pathlib import Path

from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """`from_pretrained(output_dir)` loads the model. The held-out losses are None if nothing was held out."""

    output_dir: Path
    num_steps: int
    initial_eval_loss: float | None
    final_eval_loss: float | None


def read_result(folder: RunFolder) -> RunResult:
    lines = read_lines(folder.metrics_file)
    eval_losses = [line["eval_loss"] for line in lines if "eval_loss" in line] or [None]
    return RunResult(
        output_dir=folder.path,
        num_steps=folder.read().schedule.num_steps,
        initial_eval_loss=eval_losses[0],
        final_eval_loss=eval_losses[-1],
    )


def describe_result(result: RunResult) -> str:
    losses = ""
    if result.initial_eval_loss is not None and result.final_eval_loss is not None:
        losses = f"Held-out loss went from {result.initial_eval_loss:.4f} to {result.final_eval_loss:.4f}.\n"
    return f"{losses}The model is in {result.output_dir}"
