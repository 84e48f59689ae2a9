"""Reads, checks, tokenises and packs all of a run's data, and says what it found."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from ds_finetune.config import DataSettings, RunConfig, flag
from ds_finetune.data.cache import Corpus, Show, cached_corpus, is_sound
from ds_finetune.data.dataset import Dataset, fitting_spans
from ds_finetune.data.packing import Rows
from ds_finetune.data.sources import Source, open_dataset, open_path
from ds_finetune.data.spans import document_spans, lengths, too_long_pairs
from ds_finetune.errors import Faults, InputError
from ds_finetune.models.outline import Outline
from ds_finetune.models.tuning import DataFormat
from ds_finetune.models.vocabulary import SEPARATOR_TOKEN, Vocabulary
from ds_finetune.units import counted


class SourceSummary(BaseModel):
    name: str
    kind: str
    digest: str


class SplitSummary(BaseModel):
    sources: list[SourceSummary]
    num_documents: int
    num_rows: int
    num_targets: int
    padding_share: float
    document_tokens: tuple[int, int, int] | None  # the shortest, the median and the longest
    num_residues: int | None = None  # of held-out proteins


class DataSummary(BaseModel):
    fingerprint: str
    block_size: int
    adds_separator_token: bool
    kind: Literal["text", "pairs", "proteins"]
    training: SplitSummary
    held_out: SplitSummary

    def is_stored_in(self, folder: Path) -> bool:
        return all(is_sound(folder / source.digest) for source in self.training.sources + self.held_out.sources)

    def load(self, folder: Path, settings: DataSettings) -> Dataset:
        """From a folder that holds each source's tokens under its digest."""
        training, held_out = (
            [Corpus(folder / source.digest) for source in split.sources] for split in (self.training, self.held_out)
        )
        return Dataset.pack(training, held_out, settings, self.block_size)


@dataclass(frozen=True)
class Sources:
    training: list[Source]
    held_out: list[Source]


@dataclass(frozen=True)
class PreparedData:
    summary: DataSummary
    vocabulary: Vocabulary
    corpora: list[Corpus]  # the training sources, then the held-out ones
    warnings: list[str]

    def data_format(self, settings: DataSettings) -> DataFormat:
        fields = settings.model_dump(include={"text_field", "prompt_field", "response_field"}, exclude_none=True)
        return DataFormat(
            kind=self.summary.kind, separator=settings.separator, block_size=self.summary.block_size, fields=fields
        )

    @property
    def protein_hashes(self) -> bytes:
        """Held-out ones too, since a copy of either is not a new design."""
        spans = document_spans(self.corpora)
        return np.unique(spans["hash"][spans["is_protein"]]).astype("<u8").tobytes()

    @property
    def token_caches(self) -> dict[str, Path]:
        return {corpus.digest: corpus.folder for corpus in self.corpora}


def find_sources(config: RunConfig, faults: Faults) -> Sources:
    """The checks that need no model. Returns the sources that passed them."""
    if config.train_file and config.dataset:
        faults.add("--train-file and --dataset are both given.\nKeep one of them.")
    if not config.train_file and not config.dataset:
        faults.add("There is no data to train on.\nGive a text, CSV, JSONL or FASTA file with --train-file.")
    if config.dataset_config and not config.dataset:
        faults.add("--dataset-config is given without --dataset.\nAdd that, or leave it out.")
    if config.validation_file and config.validation_fraction is not None:
        faults.add("--validation-file and --validation-fraction are both given.\nKeep one of them.")
    if config.text_field and (config.prompt_field or config.response_field):
        faults.add("--text-field is given beside a prompt or response field.\nKeep one kind.")

    sources = Sources([], [])
    held_out_files = [config.validation_file] if config.validation_file else []
    for found, paths in ((sources.training, config.train_file), (sources.held_out, held_out_files)):
        for path in paths:
            with faults.collecting():
                found.append(open_path(path))
    if config.dataset and not config.train_file:
        with faults.collecting():
            splits = open_dataset(config.dataset, config.dataset_config)
            sources.training.append(splits["train"])
            if "validation" in splits and not config.validation_file and config.validation_fraction is None:
                sources.held_out.append(splits["validation"])
    return sources


def prepare_data(
    config: RunConfig, sources: Sources, model: Outline, pretrained_vocabulary: Vocabulary, show: Show
) -> PreparedData:
    faults = Faults()
    block_size = model.shape.num_positions
    with faults.collecting():
        block_size = model.block_size(config.block_size)
    uses_token = config.separator == SEPARATOR_TOKEN
    # Adding the token changes no text's tokens, so this can be done before knowing whether there are pairs.
    vocabulary = pretrained_vocabulary.with_separator_token() if uses_token else pretrained_vocabulary
    corpora, warnings = [], []
    for source in sources.training + sources.held_out:
        with faults.collecting():
            corpus = cached_corpus(source, vocabulary, config, show)
            notes = corpus.warnings + _check_pair_lengths(source, corpus, config, block_size, model)
            corpora.append(corpus)
            warnings += [f"{source.name}: {note}" for note in notes]
    faults.raise_if_any()

    training, held_out = corpora[: len(sources.training)], corpora[len(sources.training) :]
    dataset = Dataset.pack(training, held_out, config, block_size)
    warnings += _other_warnings(config, training, held_out, dataset)
    has_pairs, has_proteins = any(each.has_pairs for each in corpora), any(each.has_proteins for each in corpora)
    if has_proteins and not pretrained_vocabulary.is_for_proteins:
        warnings.append(f"The data is proteins, but {model.name}'s tokenizer is made for text. Try nferruz/ProtGPT2.")
    adds_token = uses_token and has_pairs
    keys = [[corpus.digest for corpus in split] for split in (training, held_out)]
    summary = DataSummary(
        fingerprint=hashlib.sha256(str(keys).encode()).hexdigest()[:32],
        block_size=block_size,
        adds_separator_token=adds_token,
        kind="pairs" if has_pairs else "proteins" if has_proteins else "text",
        training=_summarise(sources.training, training, dataset.training),
        held_out=_summarise(sources.held_out, held_out, dataset.held_out),
    )
    if len(dataset.held_out) and dataset.held_out.spans["is_protein"].all():
        summary.held_out.num_residues = sum(map(vocabulary.count_residues, dataset.held_out.documents()))
    return PreparedData(summary, vocabulary if adds_token else pretrained_vocabulary, corpora, warnings)


def _check_pair_lengths(
    source: Source, corpus: Corpus, config: RunConfig, block_size: int, model: Outline
) -> list[str]:
    spans = document_spans([corpus])
    too_long = spans[too_long_pairs(spans, block_size)]
    if not len(too_long):
        return []
    found = (
        f"{len(too_long):,} of {counted(len(spans), 'pair')} did not fit a row of {block_size} tokens "
        f"(the first at {corpus.unit} {too_long['line'][0]})"
    )
    num_kept = len(fitting_spans([corpus], config, block_size))
    if config.too_long != "error" and num_kept:
        num_dropped = len(spans) - num_kept
        return [f"{found}: {len(too_long) - num_dropped:,} truncated, {num_dropped:,} dropped."]
    needed = int(lengths(too_long).max())
    larger_block = (
        f"Use --block-size {needed} or more"
        if needed <= model.shape.num_positions
        else f"The longest needs {needed} tokens, and the model takes {model.shape.num_positions}. Shorten it"
    )
    other_way = ", or pass --too-long drop or --too-long truncate" if config.too_long == "error" else ""
    raise InputError(f"{source.name}: {found}.\n{larger_block}{other_way}.")


def _other_warnings(
    config: RunConfig, training: list[Corpus], held_out: list[Corpus], dataset: Dataset
) -> Iterator[str]:
    if not len(dataset.held_out) and config.validation_fraction != 0:
        yield (
            "The data is too small to split, so there will be no held-out loss. "
            "Give a --validation-file, or a larger --validation-fraction."
        )
    hashes, held_out_spans, spans = document_spans(training)["hash"], document_spans(held_out), dataset.training.spans
    if num_copies := len(hashes) - len(np.unique(hashes)):
        yield f"Found {counted(num_copies, 'duplicate document')}. Copies are kept, on the same side of the split."
    if len(shared := held_out_spans[np.isin(held_out_spans["hash"], hashes)]):
        effect = "They are not held out" if shared["is_protein"].all() else "Their loss will look better than it is"
        yield f"Found {counted(len(shared), 'held-out document')} in the training data too. {effect}."
    if num_cut := int((spans["is_protein"] & (lengths(spans) > dataset.training.block_size)).sum()):
        yield f"Found {counted(num_cut, 'protein')} longer than a row. Each goes on in the next; see --block-size."
    if "\\n" in config.separator or "\\t" in config.separator:
        yield "--separator holds a backslash, which is trained on as it is. For a newline, type $'\\n' in the shell."
    corpora = training + held_out
    unused = [] if any(corpus.has_pairs for corpus in corpora) else ["separator", "too_long"]
    if all(corpus.kind in ("text", "proteins") for corpus in corpora):
        unused += ["text_field", "prompt_field", "response_field"]
    if all(corpus.kind == "text" for corpus in corpora):
        unused.append("skip_bad_rows")
    if config.dataset and not config.validation_file:
        unused.append("encoding")
    for name in filter(config.is_given, unused):
        yield f"{flag(name)} has no effect on this kind of data."


def _summarise(sources: list[Source], corpora: list[Corpus], rows: Rows) -> SplitSummary:
    return SplitSummary(
        sources=[
            SourceSummary(name=source.name, kind=corpus.kind, digest=corpus.digest)
            for source, corpus in zip(sources, corpora, strict=True)
        ],
        num_documents=len(rows.spans),
        num_rows=len(rows),
        num_targets=rows.num_targets,
        padding_share=rows.padding_share,
        document_tokens=tuple(np.quantile(lengths(rows.spans) + 1, [0, 0.5, 1]).astype(int).tolist())
        if len(rows)
        else None,
    )
