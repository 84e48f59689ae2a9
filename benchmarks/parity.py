"""Compares whole runs, from the data files to the exported weights, with the fp64 reference.

python -m benchmarks.parity
"""

import json
import math
import random
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.one_launch import run_all
from benchmarks.reference import Reference
from benchmarks.synthetic import write_random_model
from ds_finetune import RunConfig
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder

BLOCK_SIZE = 32
# Two updates of warm-up and two of linear decay, written out so that the schedule is checked too.
RATES = [1.5e-3, 3e-3, 3e-3, 1.5e-3]
# With its usual epsilon Adam ignores the gradient's size, and would hide a wrong scale or a missed clip.
DECAY, CLIP, EPSILON = 0.1, 0.5, 1e-3
SHARDINGS = [
    (0, "none"),
    (1, "none"),
    (1, "optimizer"),
    (2, "none"),
    (2, "optimizer"),
    (3, "none"),
    (3, "optimizer"),
    (3, "all"),
]


@dataclass(frozen=True)
class Errors:
    """The largest differences from the reference."""

    loss: float  # absolute, over the updates and the held-out losses
    grad_norm: float  # relative
    weights: float  # the distance from the reference's final weights, over the distance that those moved

    def within(self, tolerance: "Errors") -> bool:
        return all(error <= limit for error, limit in zip(vars(self).values(), vars(tolerance).values(), strict=True))


TOLERANCES = {
    "fp32": Errors(loss=1e-5, grad_norm=1e-5, weights=1e-4),
    "fp16": Errors(loss=1e-3, grad_norm=3e-3, weights=1e-2),
    "bf16": Errors(loss=5e-3, grad_norm=2e-2, weights=5e-2),
}


class Problem:
    """A tiny model, and unequal documents: pairs, short texts and texts of several rows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = write_random_model(folder / "model", "tiny")
        generator = random.Random(0)

        def text(length: int) -> str:
            return "".join(generator.choices("abcdefgh", k=1) + generator.choices("abcdefgh \n", k=length - 1))

        self.texts = [text(length) for length in (1, 3, 9, 14, 31, 32, 50, 101)]
        self.pairs = [(text(generator.randint(1, 12)), text(generator.randint(1, 18))) for _ in range(18)]
        self.held_out = [text(length) for length in (2, 20, 45, 7, 30)]
        (folder / "texts.txt").write_text("<|endoftext|>".join(self.texts))
        (folder / "held_out.txt").write_text("<|endoftext|>".join(self.held_out))
        records = [json.dumps({"prompt": prompt, "response": response}) for prompt, response in self.pairs]
        (folder / "pairs.jsonl").write_text("\n".join(records))

        reference = Reference(self.model, BLOCK_SIZE, add_separator=True)
        self.initial_weights = reference.weights()
        documents = [*self.texts, *self.pairs]
        self.expected = reference.train(documents, self.held_out, RATES, decay=DECAY, clip=CLIP, epsilon=EPSILON)

    def config(self, name: str, **changes) -> RunConfig:
        settings = {
            "model": self.model,
            "train_file": [self.folder / "texts.txt", self.folder / "pairs.jsonl"],
            "validation_file": self.folder / "held_out.txt",
            "block_size": BLOCK_SIZE,
            "dropout": 0,
            "global_batch_size": 24,  # more than the data's rows
            "max_steps": len(RATES),
            "learning_rate": max(RATES),
            "warmup_steps": 2,
            "weight_decay": DECAY,
            "max_grad_norm": CLIP,
            "adam_epsilon": EPSILON,
            "eval_every": 2,
            "cache_dir": self.folder / "cache",
            "output_dir": self.folder / name,
        }
        return RunConfig(**settings | changes)

    def plan_config(self, num_ranks: int, stage: int, offload: str, precision: str) -> RunConfig:
        """With accumulation 4, since 2 would hide the loss of the middle micro-batches."""
        return self.config(
            f"{num_ranks}-ranks-stage-{stage}-{offload}-{precision}",
            gpus=num_ranks,
            zero_stage=stage,
            offload=offload,
            precision=precision,
            micro_batch_size=6 // num_ranks,
            activation_checkpointing=("none", 2, "all")[(stage + num_ranks) % 3],
        )

    def compiled_config(self, precision: str) -> RunConfig:
        """Some layers are recomputed, and the micro-batches differ in size."""
        plan = {
            "gpus": 1,
            "zero_stage": 2,
            "offload": "optimizer",
            "micro_batch_size": 6,
            "activation_checkpointing": 2,
        }
        return self.config(f"compiled-{precision}", precision=precision, compile=True, **plan)

    def errors(self, folder: RunFolder) -> Errors:
        if error := folder.read().error:
            raise RuntimeError(error)
        lines = read_lines(folder.metrics_file)
        updates = [line for line in lines if "loss" in line]
        eval_losses = [line["eval_loss"] for line in lines if "eval_loss" in line]
        losses = [update["loss"] for update in updates] + [eval_losses[0], eval_losses[-1]]
        expected = self.expected
        return Errors(
            loss=max(abs(a - b) for a, b in zip(losses, expected.losses + expected.eval_losses, strict=True)),
            grad_norm=max(abs(a["grad_norm"] / b - 1) for a, b in zip(updates, expected.grad_norms, strict=True)),
            weights=_distance(load_file(folder.path / "model.safetensors"), expected.weights)
            / _distance(self.initial_weights, expected.weights),
        )


def _distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    return math.sqrt(sum((first[name].double() - second[name]).square().sum().item() for name in first | second))


def measure(folder: Path, rank_counts: list[int], precisions: list[str]) -> list[dict]:
    problem, results = Problem(folder), []
    for num_ranks in rank_counts:
        plans = [(num_ranks, *sharding, precision) for precision in precisions for sharding in SHARDINGS]
        for plan, run in zip(plans, run_all([problem.plan_config(*plan) for plan in plans]), strict=True):
            errors = problem.errors(run)
            described = dict(zip(("ranks", "zero_stage", "offload", "precision"), plan, strict=True))
            results.append(described | {"errors": asdict(errors), "passed": errors.within(TOLERANCES[plan[-1]])})
    return results


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(Path(scratch), [1, 2, 3], list(TOLERANCES))
    for precision in TOLERANCES:
        errors = [result["errors"] for result in results if result["precision"] == precision]
        worst = ", ".join(f"{name} {max(error[name] for error in errors):.1e}" for name in errors[0])
        print(f"{precision}, the worst of {len(errors)} plans: {worst}")
    failed = [result for result in results if not result["passed"]]
    for result in failed:
        print("failed:", result)
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
