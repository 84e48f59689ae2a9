"""Make a model folder that stock transformers loads out of a checkpoint. It needs no GPU."""

import json
from collections.abc import Sequence
from pathlib import Path

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults
from ds_finetune.runs.claim import check_writable, other_files
from ds_finetune.runs.console import printable
from ds_finetune.runs.folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune export", __doc__, (), "CHECKPOINT DIR [flags]")
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint, or a run for its newest")
    parser.add_argument("target", type=Path, metavar="DIR", help="the model folder to make")
    parser.add_argument("--best", action="store_true", help="of a run, take the one with the lowest held-out loss")
    parser.add_setting("precision", help="of the stored weights (default: fp32)")
    parser.add_setting("overwrite_output_dir")
    config, options = parser.read(arguments, faults)
    target = RunFolder(options.target)
    with faults.collecting():
        check_writable(target.path)
        if other_files(target.path) and not config.overwrite_output_dir:
            faults.add(
                f"{target.path} already holds other files.\nChoose another folder, or pass --overwrite-output-dir."
            )
    faults.raise_if_any()
    from ds_finetune.weights.checkpoint_export import SoundCheckpoint  # late, because it imports torch

    checkpoint = SoundCheckpoint.open(options.checkpoint, best=options.best)
    checkpoint.export(target, config.precision or "fp32")
    step = checkpoint.manifest.step
    said = f"The model of step {step:,} is in {target.path}"
    print(json.dumps({"output_dir": str(target.path), "step": step}) if options.json else printable(said))
