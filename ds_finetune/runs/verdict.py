"""An estimate, as people read it: the verdict first, then where the memory goes."""

import os
import shlex
from collections.abc import Iterator

from ds_finetune.planning.estimate import Budget, Estimate
from ds_finetune.planning.search import AS_FAST
from ds_finetune.planning.timing import TIME_RANGE
from ds_finetune.units import counted, format_gib, format_roughly

BAR_COLUMNS = 30
COMMAND_COLUMNS = 66
NUM_ALTERNATIVES = 3
SMALLEST_SHOWN_SHARE = 0.015
ALWAYS_SHOWN = ("safety_margin",)
TERM_NAMES = {
    "adam_moments": "Adam moments",
    "cuda_context": "CUDA context",
    "nccl": "NCCL",
    "python_and_libraries": "Python and libraries",
}
MOMENT_NAMES = {"forward": "in the forward pass", "backward": "in the backward pass", "update": "in the update"}


def budget_rows(estimate: Estimate, host_source: str) -> Iterator[tuple[str, str]]:
    if estimate.gpu.terms:
        yield "GPU", _with_bars(estimate.gpu, "")
    yield "Host", _with_bars(estimate.host, f" {host_source}")
    yield "Disk", f"{_use_of(estimate.disk)}{' free' * (estimate.disk.capacity_bytes is not None)}"


def memory_summary(estimate: Estimate) -> str:
    return ", ".join(f"{name} {_use_of(budget)}" for name, budget in estimate.budgets.items() if budget.terms)


def describe_time(estimate: Estimate, num_steps: int | None) -> str:
    low, high = (format_roughly(factor * estimate.seconds * (num_steps or 1)) for factor in TIME_RANGE)
    if low.split()[1] == high.split()[1]:
        low = low.split()[0]
    if num_steps:
        return f"{low} to {high} for {counted(num_steps, 'update')}"
    return f"{low} to {high} an update (data or --max-steps gives the total)"


def describe_alternatives(best: Estimate, considered: list[Estimate]) -> str:
    """The best plan of some other shardings, always with one that does not fit if there is one."""
    by_sharding: dict[tuple[int, str], Estimate] = {}
    for estimate in [best, *considered]:
        by_sharding.setdefault((estimate.plan.zero_stage, estimate.plan.offload), estimate)
    others = [estimate for estimate in by_sharding.values() if estimate is not best]
    others = others or [estimate for estimate in considered if estimate is not best]
    too_large = [estimate for estimate in others if _why_short(estimate)][:1]
    nearest = [estimate for estimate in others if estimate not in too_large][: NUM_ALTERNATIVES - len(too_large)]
    return "\n".join(
        f"{_difference(best, other)}: {_why_short(other) or _why_slower(best, other)}" for other in nearest + too_large
    )


def wrapped_command(start: str, flags: list[str]) -> str:
    lines = [start]
    for flag in flags:
        if len(lines[-1]) + len(flag) >= COMMAND_COLUMNS:
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" {flag}"
    return "\n".join(lines)


def quoted_flag(flag: str, value: object) -> str:
    text = str(value)
    return f"{flag}{'=' if text.startswith('-') else ' '}{shell_word(text)}"


def shell_word(value: object) -> str:
    """On one line: sbatch refuses a script with CRLF in it, and a control character could drive a terminal."""
    text = str(value)
    if text.isprintable():
        return shlex.quote(text)
    escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n"}
    parts = (
        escapes.get(each) or (each if each.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(each)))
        for each in text
    )
    return f"$'{''.join(parts)}'"


def _use_of(budget: Budget) -> str:
    required = format_gib(budget.required_bytes)
    return required if budget.capacity_bytes is None else f"{required} of {format_gib(budget.capacity_bytes)}"


def _with_bars(budget: Budget, source: str) -> str:
    """A full bar is the capacity."""
    smallest_bytes = SMALLEST_SHOWN_SHARE * budget.required_bytes
    ordered = sorted(budget.terms.items(), key=lambda term: (term[0] in ALWAYS_SHOWN, -term[1]))
    shown = {name: size for name, size in ordered if size >= smallest_bytes or name in ALWAYS_SHOWN}
    if rest_bytes := budget.required_bytes - sum(shown.values()):
        shown["the rest"] = rest_bytes
    scale_bytes = max(budget.required_bytes, budget.capacity_bytes or 0)
    when = MOMENT_NAMES.get(budget.fullest_at or "", f"at {budget.fullest_at}")
    lines = [f"{_use_of(budget)}{source}, fullest {when}"]
    for name, size_bytes in shown.items():
        label = TERM_NAMES.get(name, name.replace("_", " "))
        lines.append(f"  {label:<24}{format_gib(size_bytes):>9} {_bar(size_bytes / scale_bytes)}")
    return "\n".join(lines)


def _bar(share: float) -> str:
    whole, eighths = divmod(max(1, round(8 * BAR_COLUMNS * share)), 8)
    return "█" * whole + ("", *"▏▎▍▌▋▊▉")[eighths]


def _difference(best: Estimate, other: Estimate) -> str:
    if (sharding := other.plan.describe_sharding()) != best.plan.describe_sharding():
        return sharding.removeprefix("ZeRO ")
    return f"{other.plan.precision}, micro-batch {other.plan.micro_batch_size}"


def _why_short(estimate: Estimate) -> str:
    budgets = {"GPU": estimate.gpu, "host": estimate.host}
    return ", ".join(
        f"{name} {format_gib(each.missing_bytes)} short" for name, each in budgets.items() if each.missing_bytes
    )


def _why_slower(best: Estimate, other: Estimate) -> str:
    excess = other.seconds / best.seconds - 1
    if excess < AS_FAST - 1:
        return "as fast, in more memory"
    cause = max(other.update_seconds, key=lambda name: other.update_seconds[name] - best.update_seconds[name])
    return f"{excess:.0%} slower ({cause.replace('pcie', 'PCIe')})"
