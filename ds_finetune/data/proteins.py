"""Protein sequences: read from FASTA, A2M or tagged text, cleaned, and laid out as ProtGPT2 saw them."""

import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from ds_finetune.data.documents import MAX_RECORD_CHARACTERS, BadRecord, ReadReport, Text
from ds_finetune.data.text import bounded_lines
from ds_finetune.errors import InputError
from ds_finetune.models.vocabulary import END_OF_TEXT

STANDARD_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
LINE_RESIDUES = 60
# Too short a peptide can be all A, C, G and T by chance.
SHORTEST_JUDGED_SEQUENCE = 20
NUCLEOTIDE_SHARE = 0.95

FASTA_START = re.compile(r"\s*([;#].*\n\s*)*>.*\n\s*[A-Za-z*.-]{25,}\s")
_NOT_A_RESIDUE = re.compile(r"[^A-Z]")
_UNUSUAL_RESIDUE = re.compile(f"[^{STANDARD_RESIDUES}]")
_CLEANINGS = {
    "of gaps": re.compile(r"[-.~]"),
    "of stop marks": re.compile(r"\*"),
    "of position numbers": re.compile(r"[0-9]"),
}
_WITHOUT_BASES = str.maketrans("", "", "ACGTUN")

Sequences = Iterable[tuple[int, str]]  # as they are written, by line


def laid_out(sequence: str) -> str:
    """What stands between the start token and the end token."""
    return "\n" + "".join(
        sequence[start : start + LINE_RESIDUES] + "\n" for start in range(0, len(sequence), LINE_RESIDUES)
    )


def is_standard(sequence: str) -> bool:
    return not _UNUSUAL_RESIDUE.search(sequence)


def protein_documents(sequences: Sequences, report: ReadReport) -> Iterator[Text]:
    for line, written in sequences:
        try:
            sequence = cleaned(written, report, line)
        except BadRecord as error:
            report.bad(error, line)
            continue
        if not sequence:
            report.count("skipped", "with no residues", line)
        elif not report.has_errors:
            yield Text([laid_out(sequence)], line, is_protein=True)


def cleaned(written: str, report: ReadReport, line: int) -> str:
    sequence = "".join(written.split())
    if sequence.isascii() and sequence != sequence.upper():
        report.count("cleaned", "of lower case", line)
        sequence = sequence.upper()
    if _NOT_A_RESIDUE.search(sequence):
        for reason, pattern in _CLEANINGS.items():
            sequence, num_removed = pattern.subn("", sequence)
            if num_removed:
                report.count("cleaned", reason, line)
        if odd := _NOT_A_RESIDUE.search(re.sub("[a-z]", "", sequence)):
            raise BadRecord(f"{odd[0]!r} is not an amino acid.\nFix the sequence, or pass --skip-bad-rows.")
    num_bases = len(sequence) - len(sequence.translate(_WITHOUT_BASES))
    if (
        len(sequence) >= SHORTEST_JUDGED_SEQUENCE
        and num_bases >= NUCLEOTIDE_SHARE * len(sequence)
        and len(set(sequence)) > 3
    ):
        raise BadRecord("this is a nucleotide sequence (DNA or RNA), not a protein.\nTranslate it first, or remove it.")
    if not is_standard(sequence):
        report.count("kept", "with X or another non-standard residue", line)
    return sequence


def read_fasta(file: TextIO, report: ReadReport) -> Iterator[tuple[int, str, str]]:
    """Gives (the header's line, its name, the sequence as written)."""
    header_line, name, size = 0, "", 0
    lines: list[str] = []
    for line, text in bounded_lines(file, report):
        text = text.strip().lstrip("\ufeff")
        if text.startswith(">"):
            if header_line:
                yield header_line, name, "".join(lines)
            header_line, name, lines, size = line, next(iter(text[1:].split()), ""), [], 0
        elif text and not text.startswith((";", "#")):
            if not header_line:
                raise InputError(f"{report.place(line)}: a FASTA file begins with a line such as >name.\nAdd one.")
            lines.append(text)
            if (size := size + len(text)) > MAX_RECORD_CHARACTERS:
                raise report.too_large(header_line)
    if header_line:
        yield header_line, name, "".join(lines)


def read_tagged(file: TextIO, head: str, report: ReadReport) -> Iterator[tuple[int, str]]:
    """Sequences between end-of-text markers. With no marker, each line is one."""
    if END_OF_TEXT not in head:
        widths = {len(text.strip()) for text in head.split("\n")[:2]}
        if widths in ({60}, {70}, {80}):
            raise InputError(
                f"{report.source_name} has wrapped lines, and nothing that says where a sequence ends.\n"
                "Save it as FASTA, with a >name line above each sequence."
            )
        report.notes.append("has no >name lines or markers, so each line is taken as one sequence.")
    first_line, held = 1, ""
    for line, text in bounded_lines(file, report):
        *ended, rest = (text if END_OF_TEXT in head else text + END_OF_TEXT).split(END_OF_TEXT)
        for stretch in ended:
            if (held + stretch).strip():
                yield (first_line if held.strip() else line), held + stretch
            held = ""
        first_line, held = (first_line, held + rest) if held.strip() else (line, rest)
        if len(held) > MAX_RECORD_CHARACTERS:
            raise report.too_large(first_line)
    if held.strip():
        yield first_line, held
