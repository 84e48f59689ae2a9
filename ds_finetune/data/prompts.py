"""A user's prompt, laid out as the training data was."""

from ds_finetune.data.documents import BadRecord, Pair, ReadReport, Text
from ds_finetune.data.proteins import cleaned, laid_out
from ds_finetune.data.tokenising import context_of
from ds_finetune.errors import InputError
from ds_finetune.models.tuning import DataFormat
from ds_finetune.models.vocabulary import END_OF_TEXT, Vocabulary


def prompt_ids(prompt: str, data_format: DataFormat, vocabulary: Vocabulary) -> list[int]:
    prompt = prompt.replace("\r\n", "\n").replace("\r", "\n")
    if data_format.kind == "pairs":
        items = context_of(Pair(prompt, ""), vocabulary, data_format.separator)
    else:
        prompt = prompt.removeprefix(END_OF_TEXT)  # as ProtGPT2's own examples begin
        if data_format.kind == "proteins":
            prompt = "\n" + laid_out(protein_prefix(prompt)).strip()
        items = [*context_of(Text([]), vocabulary, data_format.separator), prompt]
    return [id_ for item in items for id_ in (vocabulary.encode([item])[0] if isinstance(item, str) else [item])]


def protein_prefix(prompt: str) -> str:
    try:
        return cleaned(prompt.removeprefix(END_OF_TEXT), ReadReport(""), 0)
    except BadRecord as error:
        raise InputError(f"In the prompt, {str(error).splitlines()[0]}\nGive the residues to begin with.") from None


def shown_text(prompt: str, new_ids: list[int], data_format: DataFormat, vocabulary: Vocabulary) -> str:
    """A question gets only its answer, and a protein comes without line breaks."""
    continuation = vocabulary.decode(new_ids)
    if data_format.kind == "proteins":
        return protein_prefix(prompt) + continuation.replace("\n", "")
    return continuation if data_format.kind == "pairs" else prompt + continuation
