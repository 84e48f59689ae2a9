"""Compares the estimator's tensor peaks with the real engine's allocations, over many settings.

    python -m benchmarks.traced_memory [--quick]

The whole grid needs 20 GiB of RAM. With --verbose, it shows what each peak consists of.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
from dataclasses import asdict, dataclass

from benchmarks.allocations import Trace, trace
from benchmarks.parity import SHARDINGS
from benchmarks.synthetic import gpt2_config
from ds_finetune import RunConfig
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.ds_config import deepspeed_config
from ds_finetune.planning.memory.activations import our_passes
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.layout import flat_slices
from ds_finetune.planning.memory.moments import moments_of
from ds_finetune.planning.memory.terms import Terms, added, largest, total
from ds_finetune.planning.plan import Plan
from ds_finetune.runs.measurement import Trial

MEDIAN_LIMIT, WORST_LIMIT, UNDER_LIMIT = 0.02, 0.05, 0.02
ONLY_ON_CUDA = ("copy_back", "offload_transfer", "pinned_rounding")


@dataclass(frozen=True)
class Setting:
    shape: str
    device: str
    zero_stage: int
    offload: str
    precision: str
    num_ranks: int
    micro_batch_size: int
    block_size: int
    accumulation: int
    checkpointed_layers: int
    tuning: tuple[tuple[str, int], ...] = ()  # settings

    def trial(self) -> Trial:
        model = gpt2_config(self.shape).to_dict()
        fields = {name: value for name, value in asdict(self).items() if name in Plan.model_fields}
        # Pinning is always on, because that is how the trace tells the host's buffers from the device's.
        plan = Plan(**fields, device_name="traced", pin_memory=True, gradient_accumulation_steps=self.accumulation)
        return Trial(
            model=model,
            settings=RunConfig(
                global_batch_size=self.num_ranks * self.micro_batch_size * self.accumulation, **dict(self.tuning)
            ),
            block_size=self.block_size,
            plan=plan,
            deepspeed_config=deepspeed_config(plan, ModelShape.from_config(model), 1.0, {}),
            num_updates=2,
        )


def drawn_settings(shapes: list[str], seed: int) -> list[Setting]:
    """Each shape under each sharding, with the rest drawn at random."""
    generator, settings = random.Random(seed), []
    for shape, (stage, offload) in itertools.product(shapes, SHARDINGS):
        num_layers = gpt2_config(shape).n_layer
        device = generator.choice(["cuda", "cuda", "cuda", "cpu"])
        settings.append(
            Setting(
                shape,
                device,
                stage,
                offload,
                precision=generator.choice(["fp32", "fp16", "bf16"]) if device == "cuda" else "fp32",
                num_ranks=generator.choice([1, 1, 2, 3, 4, 8, 64]),
                micro_batch_size=generator.choice([1, 2, 4] if shape == "small" else [1, 2]),
                block_size=generator.choice([64, 256, 512, 1024]),
                accumulation=generator.choice([1, 2]),
                checkpointed_layers=generator.choice([0, num_layers // 2, num_layers]),
            )
        )
    return settings


QUICK = drawn_settings(["small"], seed=0)
# Mostly the plans that cards of 6 to 16 GiB get.
LARGE = [
    Setting("124M", "cuda", 3, "optimizer", "bf16", 2, 1, 64, 1, 12),
    Setting("355M", "cuda", 0, "none", "fp16", 2, 1, 512, 1, 0),
    Setting("355M", "cpu", 2, "optimizer", "fp32", 2, 1, 256, 2, 24),
    Setting("355M", "cuda", 1, "none", "bf16", 4, 2, 1024, 1, 12),
    Setting("355M", "cuda", 3, "none", "fp16", 2, 1, 1024, 2, 0),
    Setting("774M", "cuda", 2, "none", "fp16", 4, 2, 1024, 1, 0),
    Setting("774M", "cuda", 2, "optimizer", "fp16", 2, 2, 1024, 1, 18),
    Setting("1.5B", "cuda", 3, "optimizer", "fp16", 4, 1, 1024, 1, 48),
    Setting("1.5B", "cuda", 3, "all", "bf16", 8, 2, 1024, 1, 48),
]
LORA, FROZEN = (("lora_rank", 8),), (("freeze_layers", 4),)
PARTIAL = [
    Setting("small", "cuda", 0, "none", "fp16", 1, 2, 1024, 2, 0, LORA),
    Setting("small", "cuda", 2, "optimizer", "bf16", 2, 4, 1024, 1, 6, LORA),
    Setting("small", "cuda", 3, "all", "bf16", 2, 4, 1024, 1, 6, LORA),
    Setting("82M", "cuda", 3, "none", "fp16", 2, 1, 512, 1, 3, LORA),
    Setting("small", "cpu", 1, "none", "fp32", 1, 1, 512, 2, 0, LORA),
    Setting("small", "cuda", 2, "none", "fp16", 2, 2, 1024, 1, 2, FROZEN),
    Setting("small", "cuda", 3, "optimizer", "bf16", 2, 2, 1024, 1, 0, (*FROZEN, ("freeze_embeddings", True))),
]
GRID = [*QUICK, *PARTIAL, *drawn_settings(["small"] * 4 + ["82M", "124M"], seed=2), *LARGE]


def job_of(trial: Trial) -> Job:
    return Job(
        trial.shape,
        trial.block_size,
        trial.plan,
        trial.deepspeed_config["zero_optimization"],
        tuning=Tuning.of(trial.settings, trial.shape),
    )


def traces(setting: Setting) -> list[Trace]:
    """Under stages 1 and 2 the ranks differ, so the last and each one that is expected to be fullest are traced."""
    trial = setting.trial()
    ranks = {0}
    if setting.zero_stage in (1, 2):
        ranks = {setting.num_ranks - 1, *(own.rank for own in flat_slices(job_of(trial).layout, setting.num_ranks))}
    return [trace(trial, rank) for rank in sorted(ranks)]


def predicted(setting: Setting) -> dict[str, Terms]:
    job = job_of(setting.trial())
    # On the CPU a move between host and device copies nothing, so the start-up cannot be seen as on CUDA.
    moments = [moment for moment in moments_of(job, our_passes(job)) if moment.name != "start-up"]

    def peak(alternatives) -> Terms:
        return largest(
            {name: size for name, size in terms.items() if name not in ONLY_ON_CUDA} for terms in alternatives
        )

    return {
        "total": peak(added(moment.device, moment.host) for moment in moments),
        # The trace knows only lasting buffers to be the host's.
        "device": peak(added(m.device, {"overflow_test": m.host.get("overflow_test", 0)}) for m in moments),
    }


def compare(setting: Setting, traced: list[Trace], *, verbose: bool = False) -> dict[str, float]:
    errors = {}
    for kind, terms in predicted(setting).items():
        peak = max((getattr(one, kind) for one in traced), key=lambda peak: peak.size_bytes)
        errors[kind] = total(terms) / peak.size_bytes - 1
        if verbose:
            print(
                f"  {kind}, predicted: {_megabytes(terms)}\n  at {peak.phase}: {_megabytes(peak.made_by)}",
                file=sys.stderr,
            )
    return errors


def _megabytes(terms: dict[str, int]) -> str:
    ordered = sorted(terms.items(), key=lambda term: -term[1])
    return ", ".join(f"{name} {size / 1e6:.1f}" for name, size in ordered if size > total(terms) / 500)


def summarise(errors: list[float]) -> dict[str, float]:
    return {"median": statistics.median(map(abs, errors)), "highest": max(errors), "lowest": min(errors)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the settings that the tests use")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    results = []
    for setting in QUICK if options.quick else GRID:
        results.append(compare(setting, traces(setting), verbose=options.verbose))
        print(*asdict(setting).values(), *(f"{error:+.1%}" for error in results[-1].values()), file=sys.stderr)
    summary = {kind: summarise([result[kind] for result in results]) for kind in ("device", "total")}
    print(json.dumps({"num_settings": len(results), **summary}, indent=2))
    return not all(
        errors["median"] <= MEDIAN_LIMIT and errors["highest"] <= WORST_LIMIT and errors["lowest"] >= -UNDER_LIMIT
        for errors in summary.values()
    )


if __name__ == "__main__":
    sys.exit(main())
