"""What becomes of each setting when a run goes on. A test makes sure that none is without a rule."""

from typing import Any

from ds_finetune.config import PlanSettings, RunConfig, flag
from ds_finetune.errors import Faults
from ds_finetune.models.known import canonical_name
from ds_finetune.planning.schedule import Schedule

# They decide which rows each step takes, or what the stored tensors mean.
REFUSED = {"model", "block_size", "global_batch_size", "seed", "validation_fraction", "too_long"}
REFUSED |= {"freeze_layers", "freeze_embeddings", "lora_rank"}
# They may change, as long as the tokens come out the same.
JUDGED_BY_TOKENS = {
    *("train_file", "dataset", "validation_file", "text_field", "prompt_field", "response_field", "separator"),
    *("encoding", "skip_bad_rows", "cache_dir", "dataset_config"),
}
APPLIED = {
    *("dropout", "epochs", "max_steps", "learning_rate", "lr_schedule", "warmup_steps", "weight_decay"),
    *("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "eval_every", "save_every", "save_minutes"),
    *("keep_checkpoints", "remote", "stall_minutes", "max_restarts", "gpus", "gpu_memory", "host_memory"),
    *("ignore_estimate", "warmup_fraction", "sample_prompt", "sample_every", "track"),
}
# They count only for the command that gives them.
NOT_KEPT = {*PlanSettings.model_fields, "nodes", "gpu", "max_minutes", "output_dir", "overwrite_output_dir"}
NOT_KEPT |= {"compile"}  # so that a machine without a compiler can go on


def way_on(folder: object) -> str:
    return f"To go on from these weights, run `ds-finetune export {folder} DIR` and train DIR in a new folder."


def merged_settings(stored: RunConfig, given: RunConfig, faults: Faults) -> tuple[RunConfig, list[str]]:
    """Returns the settings to go on with, and a line for each that was applied."""
    changes = {
        name: getattr(given, name)
        for name in RunConfig.model_fields
        if given.is_given(name) and _plain(name, getattr(given, name)) != _plain(name, getattr(stored, name))
    }
    for name in sorted(REFUSED & changes.keys()):
        faults.add(
            f"{flag(name)} is {changes.pop(name)}, but the run in {given.output_dir} has {_shown(stored, name)}.\n"
            f"Leave the flag out to continue it, or choose another --output-dir. {way_on(given.output_dir)}"
        )
    lines = [f"{flag(name)}: {_shown(stored, name)} -> {value}" for name, value in changes.items() if name in APPLIED]
    # One of each pair would otherwise be hidden by the stored other.
    for name, other, nothing in (
        ("epochs", "max_steps", None),
        ("warmup_fraction", "warmup_steps", None),
        ("train_file", "dataset", None),
        ("dataset", "train_file", ()),
    ):
        if given.is_given(name) and not given.is_given(other):
            changes[other] = nothing
    own = {name: getattr(given, name) for name in NOT_KEPT}
    return stored.model_copy(update=changes | own), lines


def continued_schedule(stored: Schedule, before: RunConfig, now: RunConfig, *, resets_rate: bool) -> Schedule:
    """The warm-up and the intervals that were derived from the first length stay, and so does an adjusted rate."""
    derived = Schedule.of(now, stored.steps_per_epoch, 0)
    is_new_rate = resets_rate or now.learning_rate != before.learning_rate
    return derived.model_copy(
        update={
            "peak_learning_rate": now.learning_rate if is_new_rate else stored.peak_learning_rate,
            "num_warmup_steps": (
                stored if now.warmup_steps is None and now.warmup_fraction is None else derived
            ).num_warmup_steps,
            "eval_every": now.eval_every or stored.eval_every,
        }
    )


def _plain(name: str, value: Any) -> Any:
    return canonical_name(value) if name == "model" and value else value


def _shown(settings: RunConfig, name: str) -> object:
    value = getattr(settings, name)
    return "the default" if value is None else value
