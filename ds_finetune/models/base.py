"""The pretrained model that a run starts from, known without loading its weights."""

from dataclasses import dataclass, replace
from typing import Self

from ds_finetune.models.files import ModelFiles
from ds_finetune.models.outline import Outline
from ds_finetune.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    outline: Outline
    vocabulary: Vocabulary

    @classmethod
    def open(cls, name: str) -> Self:
        files = ModelFiles(name)
        outline = Outline.read(files)
        vocabulary = Vocabulary.open(files, outline.config)
        return cls(files, replace(outline, is_for_proteins=vocabulary.is_for_proteins), vocabulary)
