import json
from pathlib import Path

import pytest
import torch
from transformers import get_scheduler

from benchmarks.one_launch import ROOT
from ds_finetune import RunConfig
from ds_finetune.planning.schedule import Schedule


@pytest.fixture
def with_file(dry_run):
    def run(content, *flags):
        Path("ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return dry_run("--ds", "ds.json", *flags)

    return run


def test_the_shipped_files(dry_run):
    plans = {path.stem: dry_run("--ds", path).json["plan"] for path in (ROOT / "ds_configs").iterdir()}
    assert {name: (plan["zero_stage"], plan["offload"]) for name, plan in plans.items()} == {
        "zero2": (2, "optimizer"),
        "zero2_no_offload": (2, "none"),
        "zero3": (3, "optimizer"),
        "zero3_no_offload": (3, "none"),
        "zero3_full_offload": (3, "all"),
    }


def test_concrete_values_in_a_file_are_kept(with_file):
    content = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.8, 0.9], "eps": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_num_steps": 2}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 2e8, "stage3_max_reuse_distance": 1e9},
    }
    outcome = with_file(content, "--gpus", 2)
    plan, schedule = outcome.json["plan"], outcome.json["schedule"]
    assert (plan["zero_stage"], plan["precision"]) == (1, "bf16")
    assert (plan["micro_batch_size"], plan["gradient_accumulation_steps"]) == (3, 2)
    assert (schedule["peak_learning_rate"], schedule["decay"], schedule["num_warmup_steps"]) == (1e-3, "constant", 2)
    assert "up to 12 rows" in outcome.err
    assert "no effect on this plan: zero_optimization.stage3_max_reuse_distance." in outcome.err


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ({"zero_optimisation": {"stage": 2}}, [], ["zero_optimisation", "Did you mean zero_optimization?"]),
        ({"fp16": {"enable": True}}, [], ["fp16.enable", "Did you mean enabled?"]),
        ({"fp16": True}, [], ["fp16 should be an object"]),
        ({"zero_optimization": {"stage": 5}}, [], ["zero_optimization.stage is 5"]),
        ({"zero_optimization": {"stage": 3}}, ["--zero-stage", 2], ["--zero-stage 2 conflicts"]),
        ({"gradient_clipping": 0.5}, ["--max-grad-norm", 1], ["--max-grad-norm 1.0 conflicts"]),
        ({"fp16": {"enabled": False}}, ["--precision", "fp16"], ["--precision fp16 conflicts"]),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, [], ["both fp16 and bf16"]),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, [], ["nvme", "'cpu' or 'none'"]),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, [], ["stage 3"]),
        ({"activation_checkpointing": {"partition_activations": True}}, [], ["--activation-checkpointing"]),
        ({"optimizer": {"type": "Lamb"}}, [], ["Lamb", "adamw"]),
        ({"train_batch_size": 8, "gradient_accumulation_steps": 3}, ["--micro-batch-size", 2], ["is 3", "takes 4"]),
        ('{"fp16": {},}', [], ["not valid JSON", "line 1"]),
    ],
)
def test_faults_in_a_file(with_file, content, flags, words):
    assert with_file(content, *flags).is_refusal(*words)


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_after_the_warm_up_the_schedule_is_transformers(name):
    schedule = Schedule.of(RunConfig(lr_schedule=name, learning_rate=1.0, max_steps=20, warmup_steps=4), 5, 0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    stock = get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas[0]
    rates = [schedule.learning_rate_at(step) for step in range(1, 21)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1.0, *map(stock, range(4, 20))])


def test_default_and_fractional_lengths():
    default = Schedule.of(RunConfig(), steps_per_epoch=100, num_held_out_rows=8)
    assert (default.num_steps, default.num_warmup_steps, default.eval_every) == (300, 9, 30)
    assert Schedule.of(RunConfig(epochs=1.1), 100, 0).num_steps == 110
    assert Schedule.of(RunConfig(epochs=5, max_steps=7), 100, 0).num_steps == 7
