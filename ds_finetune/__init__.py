"""Fine-tune GPT-2 and ProtGPT2 with DeepSpeed ZeRO.

The names in `__all__` are the public API. Every submodule is internal.
"""

from typing import TYPE_CHECKING

from ds_finetune.config import RunConfig
from ds_finetune.errors import DoesNotFitError, FinetuneError, InputError, StoppedError, TrainingError

__all__ = [
    "DoesNotFitError",
    "FinetuneError",
    "InputError",
    "RunConfig",
    "RunResult",
    "StoppedError",
    "TrainingError",
    "train",
]

if TYPE_CHECKING:
    from ds_finetune.launching.supervisor import RunResult, train
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that importing a light submodule does not load everything.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ds_finetune.launching import supervisor

        return getattr(supervisor, name)
