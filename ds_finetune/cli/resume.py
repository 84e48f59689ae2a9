"""Continue a run with its stored settings. Flags override them."""

from collections.abc import Sequence
from pathlib import Path

from ds_finetune.cli.train import carry_out, training_parser
from ds_finetune.errors import Faults


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = training_parser("resume", __doc__, "RUN [flags]")
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder; with --remote it need not exist yet")
    config, options = parser.read(arguments, faults)
    if config.overwrite_output_dir or config.output_dir not in (None, options.run):
        faults.add("`resume` continues the run where it is.\nLeave --output-dir and --overwrite-output-dir out.")
        faults.raise_if_any()
    carry_out(["resume", *arguments], config.model_copy(update={"output_dir": options.run}), options, faults)
