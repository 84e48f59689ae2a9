"""Measure a model's loss on a file, laid out as in training."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds_finetune.cli.flags import Parser
from ds_finetune.config import RunConfig
from ds_finetune.data.dataset import fitting_spans
from ds_finetune.data.documents import ReadReport
from ds_finetune.data.encodings import TextFile
from ds_finetune.data.preparation import PreparedData, find_sources, prepare_data
from ds_finetune.data.proteins import read_fasta
from ds_finetune.errors import Faults, InputError
from ds_finetune.runs.console import make_console, print_warnings, printable, showing_status

SETTINGS = ("block_size", "text_field", "prompt_field", "response_field", "separator", "too_long", "encoding")
LABEL_CHARACTERS = 36


def run(arguments: Sequence[str]) -> None:
    faults = Faults()
    parser = Parser("ds-finetune score", __doc__, (), "MODEL FILE [flags]")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, a model folder or a hub name")
    parser.add_argument("file", type=Path, metavar="FILE", help="any data that `train` reads")
    for name in (*SETTINGS, "skip_bad_rows", "cache_dir"):
        parser.add_setting(name)
    given, options = parser.read(arguments, faults)
    given = given.model_copy(update={"train_file": (options.file,), "validation_fraction": 0})
    sources = find_sources(given, faults)
    faults.raise_if_any()
    # Late, because they import torch.
    from ds_finetune.inference.loading import FoundModel
    from ds_finetune.inference.scoring import summed_loss

    found, console = FoundModel.find(options.model), make_console(sys.stderr)
    trained_with = {"block_size": found.data_format.block_size, "separator": found.data_format.separator}
    if not (given.text_field or given.prompt_field or given.response_field):
        trained_with |= found.data_format.fields
    config = given.with_defaults(trained_with)
    with showing_status(console, "Scoring") as show:
        data = prepare_data(config, sources, found.outline, found.vocabulary, show)
        print_warnings(console, found.notes + data.warnings)
        model, (corpus,), names = found.with_vocabulary(data.vocabulary).load(), data.corpora, _names(config, data)
        records: list[dict[str, Any]] = []
        for span in fitting_spans([corpus], config, data.summary.block_size):
            show(f"Scored {len(records):,} of {data.summary.training.num_documents:,}")
            tokens, num_given = (
                corpus.tokens[span["start"] : span["stop"] + 1],
                span["first_trained"] - span["start"] + 1,
            )
            total = summed_loss(model, tokens, int(num_given), data.summary.block_size)
            start = " ".join(data.vocabulary.decode(tokens[not span["is_pair"] :][:LABEL_CHARACTERS].tolist()).split())
            record = {"line": int(span["line"]) or None, "name": names.get(span["line"], start[:LABEL_CHARACTERS])}
            num_residues = data.vocabulary.count_residues(tokens) if span["is_protein"] else 0
            records.append(record | _figures(total, len(tokens) - int(num_given), num_residues))
    _report(records, as_json=options.json)


def _names(config: RunConfig, data: PreparedData) -> dict[int, str]:
    """A FASTA file's, by line."""
    (path,) = config.train_file
    if data.corpora[0].kind == "proteins":
        with suppress(InputError), TextFile.examine(path, config.encoding).open() as file:
            return {line: name for line, name, _ in read_fasta(file, ReadReport(str(path)))}
    return {}


def _figures(summed_loss: float, num_tokens: int, num_residues: int) -> dict[str, float]:
    figures = {
        "loss": summed_loss / num_tokens,
        "perplexity": math.exp(min(700, summed_loss / num_tokens)),
        "tokens": num_tokens,
    }
    return figures | (
        {"residues": num_residues, "loss_per_residue": summed_loss / num_residues} if num_residues else {}
    )


def _report(records: list[dict[str, Any]], *, as_json: bool) -> None:
    overall = _figures(
        sum(record["loss"] * record["tokens"] for record in records),
        sum(record["tokens"] for record in records),
        sum(record["residues"] for record in records) if all("residues" in record for record in records) else 0,
    )
    if as_json:
        print(json.dumps(overall | {"records": records}))
        return
    has_residues = "residues" in overall
    print(f"{'line':>6} {'tokens':>7} {'loss':>7} {'perplexity':>10} {'a residue ' * has_residues}record")
    for record in [*records, overall | {"line": None, "name": "all"}]:
        per_residue = f"{record['loss_per_residue']:9.4f} " if has_residues else ""
        figures = f"{record['tokens']:7} {record['loss']:7.4f} {record['perplexity']:10.2f} {per_residue}"
        print(f"{record['line'] or '-':>6} {figures}{printable(record['name'])}")
