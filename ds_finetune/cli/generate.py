"""Continue a text, answer a question or design proteins, whichever the model was trained to do."""

import argparse
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_finetune.cli.flags import Parser
from ds_finetune.config import DesignSettings, SamplingSettings, flag
from ds_finetune.errors import Faults, InputError
from ds_finetune.runs.claim import check_writable
from ds_finetune.runs.console import make_console, print_warnings, printable, showing_status
from ds_finetune.units import counted

if TYPE_CHECKING:
    from ds_finetune.inference.designs import Designer, Designs
    from ds_finetune.inference.loading import FoundModel

DEFAULT_NUM_DESIGNS = 10
SAMPLE_DIVIDER = "\n\n" + "-" * 20 + "\n\n"


def run(arguments: Sequence[str]) -> None:
    faults, parser = Faults(), _parser()
    options = parser.parse(arguments, faults)
    given, limits = (
        parser.validated(SamplingSettings, options, faults),
        parser.validated(DesignSettings, options, faults),
    )
    seed = parser.settings(options, faults).seed if hasattr(options, "seed") else secrets.randbelow(10**6)
    if options.output:
        with faults.collecting():
            check_writable(options.output.parent)
        if options.output.is_dir():
            faults.add(f"--output {options.output} is a folder.\nGive a file's name.")
    faults.raise_if_any()
    # Late, because they import torch.
    from ds_finetune.inference.decoding import with_defaults
    from ds_finetune.inference.designs import Designer
    from ds_finetune.inference.loading import FoundModel
    from ds_finetune.inference.texts import decoder_for, generate_texts

    found, console = FoundModel.find(options.model), make_console(sys.stderr)
    prompts = options.prompt or [""]
    print_warnings(console, found.notes + _check(found, prompts, given, limits, faults))
    with showing_status(console, "Generating") as show:
        model = found.load()
        decoder = decoder_for(model, found, with_defaults(given, found.data_format), seed)
        if found.data_format.kind == "proteins":
            designer = Designer(model, found, decoder, limits, prompts[0])
            content, text = _design(designer, given.num_samples or DEFAULT_NUM_DESIGNS, show)
        else:
            num_samples = given.num_samples or 1
            samples = [
                each for prompt in prompts for each in generate_texts(model, found, decoder, prompt, num_samples)
            ]
            content = {"samples": [asdict(sample) for sample in samples]}
            text = SAMPLE_DIVIDER.join(sample.text for sample in samples) + "\n"
            if found.data_format.kind == "pairs" and (num_cut := sum(not sample.finished for sample in samples)):
                print_warnings(console, [f"{counted(num_cut, 'answer')} did not end within --max-new-tokens."])
    if not hasattr(options, "seed"):
        console.print(f"To get the same again, pass --seed {seed}.")
    _deliver(content | {"seed": seed}, text, options)


def _parser() -> Parser:
    parser = Parser("ds-finetune generate", __doc__, (SamplingSettings, DesignSettings), "MODEL [flags]")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, a model folder or a hub name")
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="the beginning or the question; repeatable")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the samples there")
    parser.add_setting("seed", help="decides the samples (default: a new one each time)")
    return parser


def _check(
    found: "FoundModel", prompts: list[str], given: SamplingSettings, limits: DesignSettings, faults: Faults
) -> list[str]:
    """Returns the warnings."""
    from ds_finetune.inference.texts import room_after

    kind, warnings = found.data_format.kind, []
    if kind == "pairs" and not all(map(str.strip, prompts)):
        faults.add("This model answers prompts, and none is given.\nPass --prompt.")
    if kind == "proteins" and len(prompts) > 1:
        faults.add("Proteins are ranked for one beginning at a time.\nGive one --prompt.")
    if limits.min_residues > limits.max_residues:
        faults.add(
            f"--min-residues is {limits.min_residues}, above the {limits.max_residues} of --max-residues.\nSwap them."
        )
    for prompt in prompts:
        with faults.collecting():
            if (room := room_after(prompt, found)) < (given.max_new_tokens or 0):
                warnings.append(f"The model's positions leave room for {room:,} new tokens.")
    faults.raise_if_any()
    if kind != "proteins":
        warnings += [f"{flag(name)} has no effect, as this is no protein model." for name in limits.model_fields_set]
    elif found.known_sequences is None:
        warnings.append("This model's training sequences are not known, so a design may be one of them.")
    return warnings


def _design(designer: "Designer", num_wanted: int, show: Any) -> tuple[dict[str, Any], str]:
    from ds_finetune.data.proteins import laid_out

    def on_progress(designs: "Designs") -> None:
        show(f"{len(designs.ranked):,} valid of {counted(designs.num_candidates, 'candidate')}")

    designs, console = designer.design(num_wanted, on_progress), make_console(sys.stderr)
    rejected = ", ".join(f"{number:,} {reason}" for reason, number in designs.rejected.most_common()) or "none"
    console.print(
        f"Kept {len(designs.ranked):,} of {counted(designs.num_candidates, 'candidate')}. Rejected: {rejected}."
    )
    if shortfall := num_wanted - len(designs.ranked):
        advice = "Raise --candidates, or widen --min-residues and --max-residues."
        print_warnings(console, [f"That is {shortfall:,} short of the {num_wanted:,} asked for. {advice}"])
    content = {
        "samples": [asdict(design) for design in designs.ranked],
        "candidates": designs.num_candidates,
        "rejected": designs.rejected,
        "shortfall": shortfall,
    }
    fasta = "".join(
        f">design_{rank} length={len(design.sequence)} perplexity={design.perplexity:.2f}{laid_out(design.sequence)}"
        for rank, design in enumerate(designs.ranked, start=1)
    )
    return content, fasta


def _deliver(content: dict[str, Any], text: str, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(content))
    try:
        if options.output:
            options.output.parent.mkdir(parents=True, exist_ok=True)
            options.output.write_text(text, encoding="utf-8")
            return
    except OSError as error:
        print(printable(text) * (not options.json), end="")
        raise InputError(
            f"--output {options.output}: {error.strerror}.\nThe samples are shown above instead."
        ) from None
    if not options.json:
        print(printable(text) if sys.stdout.isatty() else text, end="")
