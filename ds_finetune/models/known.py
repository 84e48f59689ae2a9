"""The usual models, which can be planned for without a download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class KnownModel:
    hub_name: str
    size: str
    num_layers: int
    width: int
    is_for_proteins: bool = False

    @property
    def short_name(self) -> str:
        return self.hub_name.partition("/")[2]

    @property
    def config(self) -> dict[str, Any]:
        return {"model_type": "gpt2", "n_layer": self.num_layers, "n_embd": self.width, "n_head": self.width // 64}


KNOWN_MODELS = (
    KnownModel("distilbert/distilgpt2", "82M", 6, 768),
    KnownModel("openai-community/gpt2", "124M", 12, 768),
    KnownModel("openai-community/gpt2-medium", "355M", 24, 1024),
    KnownModel("openai-community/gpt2-large", "774M", 36, 1280),
    KnownModel("openai-community/gpt2-xl", "1.5B", 48, 1600),
    KnownModel("nferruz/ProtGPT2", "774M", 36, 1280, is_for_proteins=True),
)


def known_model(name: str) -> KnownModel | None:
    """By hub name, by its last part, or by size, in any letter case."""
    for model in KNOWN_MODELS:
        if name.lower() in (model.hub_name.lower(), model.short_name.lower(), model.size.lower()):
            return model
    return None


def canonical_name(name: str) -> str:
    """The same for every spelling of one model."""
    if (path := Path(name).expanduser()).is_dir():
        return str(path.resolve())
    return known.hub_name if (known := known_model(name)) else name
