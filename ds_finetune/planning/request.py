"""A question for the planner, and the choices that it leaves open."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ds_finetune.config import Offload, Precision, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.models.outline import Outline
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.cards import Card
from ds_finetune.planning.ds_config import deepspeed_config
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.terms import rounded_up
from ds_finetune.planning.plan import Plan

LOWEST_STAGE: dict[Offload, int] = {"none": 0, "optimizer": 1, "all": 3}


@dataclass(frozen=True)
class Request:
    config: RunConfig  # with the values of the --ds file filled in
    ds_file: DeepSpeedFile
    hardware: Hardware
    shape: ModelShape
    block_size: int
    has_dropout: bool
    new_token_id: int | None = None

    @classmethod
    def of(cls, config: RunConfig, ds_file: DeepSpeedFile, hardware: Hardware, model: Outline) -> Self:
        block_size = model.block_size(config.block_size)
        return cls(config, ds_file, hardware, model.shape, block_size, model.has_dropout(config.dropout))

    @cached_property
    def tuning(self) -> Tuning:
        return Tuning.of(self.config, self.shape, self.new_token_id)

    def job(self, plan: Plan) -> Job:
        zero_config = self.deepspeed_config(plan)["zero_optimization"]
        return Job(
            self.shape,
            self.block_size,
            plan,
            zero_config,
            self.has_dropout,
            self.tuning,
            bool(self.config.sample_prompt),
            self.hardware.pinned_rounding_limit_bytes,
        )

    def deepspeed_config(self, plan: Plan) -> dict[str, Any]:
        return deepspeed_config(plan, self.shape, self.config.max_grad_norm, self.ds_file.passed_on)


@dataclass(frozen=True)
class Choices:
    """What the user did not pin, and the hardware allows. None of these is empty."""

    shardings: list[tuple[int, Offload]]
    precisions: list[Precision]
    pinnings: list[bool]
    batches: list[tuple[int, int]]  # (micro-batch size, accumulation steps), from the smallest micro-batch up
    checkpointed_layers: range

    @classmethod
    def of(cls, request: Request) -> Self:
        faults = Faults()
        with faults.collecting():
            Tuning.of(request.config, request.shape)
        pinned = request.ds_file.values.get("zero_optimization.offload_optimizer.pin_memory")
        choices = cls(
            _shardings(request, faults),
            _precisions(request, faults),
            [False] if request.hardware.card is None else [True, False] if pinned is None else [pinned],
            _batches(request, faults),
            _checkpointed_layers(request, faults),
        )
        faults.raise_if_any()
        return choices


def usable_precisions(card: Card | None) -> list[Precision]:
    """The preferred one first. By compute capability, since torch claims bf16 on older cards and emulates it."""
    if card is None:
        return ["fp32", "bf16", "fp16"]
    if card.compute_capability is None:
        return ["fp16", "bf16", "fp32"]
    # On Pascal (6.x) fp16 is no faster than fp32, but it halves the memory.
    lowest_major: dict[Precision, int] = {"bf16": 8, "fp16": 6, "fp32": 0}
    return [name for name, major in lowest_major.items() if card.compute_capability[0] >= major]


def _shardings(request: Request, faults: Faults) -> list[tuple[int, Offload]]:
    config = request.config
    offloads = [config.offload] if config.offload else [o for o in LOWEST_STAGE if o in request.ds_file.offloads]
    stages = range(4) if config.zero_stage is None else [config.zero_stage]
    shardings = [(stage, offload) for offload in offloads for stage in stages if stage >= LOWEST_STAGE[offload]]
    if config.compile and shardings:
        return _compilable(shardings, request.hardware.card, faults)
    if not shardings:
        faults.add(
            f"Offload {offloads[0]!r} does not work with ZeRO stage {stages[0]}.\n"
            f"Use stage {'3' if offloads[0] == 'all' else '1, 2 or 3'}, or offload less."
        )
    return shardings


def _compilable(shardings: list[tuple[int, Offload]], card: Card | None, faults: Faults) -> list[tuple[int, Offload]]:
    if card and card.compute_capability and card.compute_capability < (7, 0):
        faults.add(f"--compile needs compute capability 7.0, which the {card.name} lacks.\nLeave it out.")
    unsharded = [(stage, offload) for stage, offload in shardings if stage < 3]
    if not unsharded:
        faults.add("--compile does not work with ZeRO stage 3, which gathers weights inside a layer.\nLeave one out.")
    return unsharded


def _precisions(request: Request, faults: Faults) -> list[Precision]:
    card = request.hardware.card
    usable = usable_precisions(card)
    wanted = {request.config.precision} if request.config.precision else request.ds_file.precisions
    allowed = [name for name in usable if name in wanted]
    if card and card.compute_capability and not allowed:
        faults.add(
            f"The {card.name} (compute capability {'.'.join(map(str, card.compute_capability))}) "
            f"cannot train in {' or '.join(sorted(wanted))}.\nUse {usable[0]}, or leave the precision out."
        )
    # fp32 is the only other one that can be the faster, and only without tensor cores.
    is_pascal = card is not None and card.tflops_16_bit == card.tflops_fp32
    return allowed if is_pascal else allowed[:1]


def _batches(request: Request, faults: Faults) -> list[tuple[int, int]]:
    """Each has room for the global batch, and no round to spare."""
    config, num_ranks = request.config, request.hardware.num_ranks
    rows_per_rank = rounded_up(config.global_batch_size, num_ranks)
    # The smallest micro-batch for each number of rounds.
    sizes = sorted({rounded_up(rows_per_rank, num_rounds) for num_rounds in range(1, rows_per_rank + 1)})
    sizes = [config.micro_batch_size] if config.micro_batch_size else sizes
    batches = [(size, rounded_up(rows_per_rank, size)) for size in sizes]
    pinned_steps = request.ds_file.accumulation_steps
    if pinned_steps and pinned_steps not in (num_steps for _, num_steps in batches):
        size, num_steps = min(batches, key=lambda batch: abs(batch[1] - pinned_steps))
        faults.add(
            f"{config.ds}: gradient_accumulation_steps is {pinned_steps}, but a global batch of "
            f"{config.global_batch_size} in micro-batches of {size} on {num_ranks} rank(s) takes {num_steps}.\n"
            'Set it to "auto", or change --global-batch-size.'
        )
    return [batch for batch in batches if pinned_steps in (None, batch[1])]


def _checkpointed_layers(request: Request, faults: Faults) -> range:
    given, num_layers = request.config.activation_checkpointing, request.shape.num_layers
    if given is None:
        return range(num_layers + 1)
    number = given if isinstance(given, int) else {"none": 0, "all": num_layers}[given]
    if number > num_layers:
        faults.add(
            f"--activation-checkpointing {given} is more than the model's {num_layers} layers.\n"
            "Give a smaller number, or all."
        )
    return range(number, number + 1)
