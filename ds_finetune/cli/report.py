"""Write one self-contained HTML page with the curves, memory, events and samples of one or more runs."""

import json
from collections.abc import Sequence
from pathlib import Path

from ds_finetune.cli.flags import Parser
from ds_finetune.errors import Faults, InputError
from ds_finetune.runs.console import printable
from ds_finetune.runs.files import replace_text
from ds_finetune.runs.folder import RunFolder
from ds_finetune.watching.history import History
from ds_finetune.watching.report import BEGINNING, report_page

FILE_NAME = "report.html"


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune report", __doc__, (), "RUN [RUN ...] [flags]")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders; several are overlaid")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=f"default: {FILE_NAME} in the run, or here for several"
    )
    options = parser.parse(arguments, faults)
    histories = []
    for path in dict.fromkeys(options.runs):
        with faults.collecting():
            histories.append(History.read(RunFolder(path)))
    faults.raise_if_any()
    target = options.output or (histories[0].folder.path if len(histories) == 1 else Path()) / FILE_NAME
    try:
        if target.exists() and not _may_be_replaced(target):
            raise InputError(f"{target} exists, and is not a report of ours.\nChoose another file with --output.")
        # A name that is not UTF-8 is shown with escapes.
        replace_text(target, report_page(histories).encode(errors="backslashreplace").decode())
    except OSError as error:
        raise InputError(f"{target}: {error.strerror}.\nChoose another file with --output.") from None
    print(json.dumps({"report": str(target)}) if options.json else printable(f"The report is in {target}"))


def _may_be_replaced(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(BEGINNING)) in (b"", BEGINNING.encode())
