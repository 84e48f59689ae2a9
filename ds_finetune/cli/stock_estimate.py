"""`estimate-memory --trainer transformers`: the same terms, for a job of the stock Trainer."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_finetune.errors import DoesNotFitError, Faults
from ds_finetune.models.outline import Outline
from ds_finetune.planning.advice import shortages
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.request import Request
from ds_finetune.planning.stock_job import StockJob
from ds_finetune.runs.console import make_console, print_labelled, print_warnings, printable
from ds_finetune.runs.verdict import budget_rows


@dataclass(frozen=True)
class StockOptions:
    is_eager: bool
    autocasts: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Explaining a stock job", "These also allow --zero-stage none and --precision amp-fp16|amp-bf16."
    )
    group.add_argument("--trainer", choices=["ds-finetune", "transformers"], help="whose job (default: ours)")
    group.add_argument("--attention", choices=["eager", "sdpa"], help="the stock model's (default: sdpa)")


def take_options(options: argparse.Namespace, faults: Faults) -> StockOptions | None:
    """Takes the values that only a stock job has out of `options`, so that the rest are our own settings."""
    if options.trainer != "transformers":
        if options.attention:
            faults.add("--attention describes a stock job.\nAdd --trainer transformers, or leave it out.")
        return None
    if getattr(options, "zero_stage", None) == "none":
        del options.zero_stage
        if hasattr(options, "ds"):
            faults.add("--zero-stage none and --ds are both given.\nKeep one of them.")
    if autocasts := getattr(options, "precision", "").startswith("amp-"):
        options.precision = options.precision.removeprefix("amp-")
    return StockOptions(options.attention == "eager", autocasts)


def read_ds_file(path: Path | None, faults: Faults) -> DeepSpeedFile:
    """A stock job may have keys that we would refuse to train with."""
    own_faults = Faults()
    ds_file = DeepSpeedFile.read(path, own_faults)
    if not ds_file.values:
        faults.messages += own_faults.messages
    else:
        ignored = [f"{message.splitlines()[0]} The estimate leaves it out." for message in own_faults.messages]
        print_warnings(make_console(sys.stderr), ignored)
    return ds_file


def report(model: Outline, request: Request, options: StockOptions, *, as_json: bool) -> None:
    job = StockJob(request, options.is_eager, options.autocasts)
    estimate = job.estimate()
    plan = estimate.plan
    precision = f"amp-{request.config.precision}" if job.autocasts else plan.precision
    if not job.uses_deepspeed and plan.precision != "fp32":
        note = f"This is for weights loaded in {precision}. Trainer's --{precision} is --precision amp-{precision}."
        print_warnings(make_console(sys.stderr), [note])
    if as_json:
        content: dict[str, Any] = estimate.model_dump() | {"model": model.name, "block_size": request.block_size}
        content["plan"] |= {"precision": precision, "zero_stage": plan.zero_stage if job.uses_deepspeed else None}
        print(json.dumps(content))
    else:
        console = make_console(sys.stdout)
        subject = f"Trainer's job on {model.name}, in rows of {request.block_size:,} tokens,"
        fits = f"Yes: {subject} fits" if estimate.fits else f"No: {subject} does not fit"
        console.print(printable(f"{fits}."), style="bold", soft_wrap=False)
        sharding = plan.describe_sharding() if job.uses_deepspeed else "no DeepSpeed"
        described = (
            f"{plan.describe_hardware()}, {precision}, {sharding}\n{plan.describe_batch(request.shape.num_layers)}"
        )
        rows = [("Job", described), *budget_rows(estimate, request.hardware.host_source)]
        if not estimate.fits:
            rows.insert(
                0, ("Short", "\n".join([*shortages(estimate), "For our plan, leave --trainer and its flags out."]))
            )
        print_labelled(console, rows)
    if not estimate.fits:
        raise DoesNotFitError
