"""A whole model, from what was trained and from the pretrained weights that were not."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ds_finetune.models.tuning import LORA_SCALE, LORA_TARGETS, NEW_TOKEN_CHANGE
from ds_finetune.runs.record import ModelRecord
from ds_finetune.weights.pretrained import PretrainedWeights

EMBEDDING = "transformer.wte.weight"


class MergedWeights:
    """Frozen weights come from their files, so they are exact whatever the precision of the training was."""

    def __init__(
        self, model: ModelRecord, trained: Callable[[str], Tensor], pretrained: PretrainedWeights | None
    ) -> None:
        """`trained` may be a collective. Ranks that only take part in it have no `pretrained`."""
        self._model = model
        self._trained = trained
        self._pretrained = pretrained
        self.shapes = model.shape.parameter_shapes()
        added = [name for name in model.tuning.trained_shapes(model.shape) if name not in self.shapes]
        self._added = {name: trained(name).to("cpu", copy=True) for name in added}

    def __iter__(self) -> Iterator[Tensor]:
        for name in self.shapes:
            if self._model.tuning.trains(name):
                yield self._trained(name)
            elif self._pretrained:
                yield self._merged(name, self._pretrained)

    def write_adapter(self, folder: Path) -> None:
        """As peft saves one."""
        tuning = self._model.tuning
        tensors = {f"base_model.model.{name}": tensor for name, tensor in self._added.items() if ".lora_" in name}
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._model.name,
            "r": tuning.lora_rank,
            "lora_alpha": LORA_SCALE * tuning.lora_rank,
            "fan_in_fan_out": True,
            "target_modules": sorted(
                {name.removesuffix(".lora_A.weight") for name in self._added if ".lora_A." in name}
            ),
        }
        if tuning.new_token_id is not None and self._pretrained:
            config["trainable_token_indices"] = {"wte": [tuning.new_token_id]}
            row = self._merged(EMBEDDING, self._pretrained)[tuning.new_token_id, None].clone()
            tensors["base_model.model.transformer.wte.token_adapter.trainable_tokens_delta"] = row
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))

    def _merged(self, name: str, pretrained: PretrainedWeights) -> Tensor:
        tensor, module = pretrained.read(name), name.removesuffix(".weight")
        if module.endswith(LORA_TARGETS) and (down := self._added.get(f"{module}.lora_A.weight")) is not None:
            return tensor.addmm(down.T, self._added[f"{module}.lora_B.weight"].T, alpha=LORA_SCALE)
        if name == EMBEDDING and NEW_TOKEN_CHANGE in self._added:
            tensor = tensor.clone()
            tensor[self._model.tuning.new_token_id] += self._added[NEW_TOKEN_CHANGE]
        return tensor
