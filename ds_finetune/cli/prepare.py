"""Read and tokenise the data, and show its counts and one example as the model sees it.

It also fetches a hub model's weights, so that training needs no connection.
"""

import json
import sys
from collections.abc import Sequence

from ds_finetune.cli.flags import Parser
from ds_finetune.config import DataSettings, ModelSettings
from ds_finetune.errors import Faults
from ds_finetune.launching.new_run import check_data
from ds_finetune.runs.console import make_console, print_labelled, print_warnings
from ds_finetune.runs.header import data_rows, example_rows


def run(arguments: Sequence[str]) -> None:
    parser = Parser("ds-finetune prepare", __doc__, (ModelSettings, DataSettings))
    parser.add_argument("--dump", action="store_true", help="print every document as a line of JSON")
    faults = Faults()
    config, options = parser.read(arguments, faults)
    if options.dump and options.json:
        faults.add("--dump and --json are both given.\nKeep one of them.")
    console = make_console(sys.stderr)
    model, data = check_data(config, faults, console)
    faults.raise_if_any()
    assert model
    assert data
    if not model.files.folder and not options.dump:
        with console.status("Fetching the weights"):
            model.files.weight_files()

    if options.dump:
        for corpus in data.corpora:
            for document in corpus.documents:
                ids = corpus.tokens[document["start"] : document["stop"]].tolist()
                print(json.dumps({"text": data.vocabulary.decode(ids)}))
    elif options.json:
        print(data.summary.model_dump_json())
    else:
        print_labelled(make_console(sys.stdout), [*data_rows(data.summary), *example_rows(data)])
    print_warnings(console, data.warnings)
