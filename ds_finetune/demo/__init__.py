"""The demonstration: distilgpt2 learns to keep a lighthouse log. The text is model-written."""

from pathlib import Path

from ds_finetune.config import RunConfig

ANNOUNCEMENT = (
    "No model or data was given, so this is a demonstration: distilgpt2 learns to keep a lighthouse log.\n"
    "To train on your own text, pass --model and --train-file."
)
_SETTINGS = {
    "model": "distilbert/distilgpt2",
    "train_file": (Path(__file__).with_name("lighthouse_log.txt"),),
    "block_size": 128,
    "global_batch_size": 4,
    "learning_rate": 3e-4,
    "keep_checkpoints": 1,
    "eval_every": 5,
    "sample_prompt": ("Night 61.",),
    "sample_every": 1000,  # so only before and after
}
NUM_STEPS = 15


def is_demonstration(config: RunConfig) -> bool:
    return not (config.model or config.train_file or config.dataset)


def is_on_its_text(config: RunConfig) -> bool:
    return config.train_file == _SETTINGS["train_file"]


def with_demonstration_settings(config: RunConfig) -> RunConfig:
    """Whatever the user did give is kept."""
    settings = {name: value for name, value in _SETTINGS.items() if not config.is_given(name)}
    if not config.is_given("epochs") and not config.is_given("max_steps"):
        settings["max_steps"] = NUM_STEPS
    if not config.is_given("validation_file") and not config.is_given("validation_fraction"):
        settings["validation_fraction"] = 0.1
    return config.model_copy(update=settings)
