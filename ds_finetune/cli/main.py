"""The two entry points: `ds-finetune COMMAND`, and `launch/train.py` under a launcher."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence

from ds_finetune.errors import FinetuneError, InputError, did_you_mean
from ds_finetune.runs.console import make_console, printable

COMMANDS = {
    "estimate-memory": "say whether a run fits, with which plan, and how long it takes",
    "train": "fine-tune a model; with no flags, run a demonstration",
    "prepare": "read and tokenise the data, and show what the model will see",
    "resume": "continue a run with its stored settings",
    "status": "show how a run is going",
    "report": "write a page with the curves of one or more runs",
    "adjust": "change a run's learning rate",
    "stop": "have a run save and exit",
    "export": "make a model folder of a checkpoint",
    "generate": "continue a text, answer a question or design proteins",
    "score": "measure a model's loss on a file",
    "slurm": "print or submit an sbatch script for a run",
    "doctor": "check the driver, the torch build, RAM and disk",
}
USAGE = "\n".join(
    [
        "usage: ds-finetune COMMAND [flags]\n",
        *(f"  {name:<17}{summary}" for name, summary in COMMANDS.items()),
        "\n`ds-finetune COMMAND --help` lists a command's flags.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    return _exit_code_of(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def launched_main() -> int:
    """Started without a launcher, this is `ds-finetune train`."""
    from ds_finetune.cli import train

    if "LOCAL_RANK" not in os.environ:
        return main(["train", *sys.argv[1:]])
    return _exit_code_of(lambda: train.run_as_rank(sys.argv[1:], int(os.environ["RANK"])))


def _dispatch(arguments: Sequence[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "--version":
        from importlib import metadata

        print(metadata.version("ds-finetune"))
    elif command in COMMANDS:
        # Imported by name, so that a command loads only the libraries that it needs.
        importlib.import_module(f"ds_finetune.cli.{command.replace('-', '_')}").run(arguments[1:])
    else:
        advice = did_you_mean(command, COMMANDS, otherwise=f"The commands are {', '.join(COMMANDS)}.")
        raise InputError(f"There is no command {command!r}.\n{advice}")


def _exit_code_of(command: Callable[[], None]) -> int:
    try:
        command()
        sys.stdout.flush()
    except FinetuneError as error:
        if error.messages:
            make_console(sys.stderr).print(printable(str(error)))
        return error.exit_code
    except KeyboardInterrupt:
        print("error: Interrupted before it finished.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
