"""The dimensions of a GPT-2 model."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt


class ModelShape(BaseModel):
    model_config = ConfigDict(frozen=True)

    num_layers: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    num_heads: PositiveInt
    num_positions: PositiveInt
    vocab_size: PositiveInt
    tied_head: bool = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Reads a `config.json`. Missing keys have GPT2Config's defaults."""
        width = config.get("n_embd", 768)
        return cls(
            num_layers=config.get("n_layer", 12),
            width=width,
            mlp_width=config.get("n_inner") or 4 * width,
            num_heads=config.get("n_head", 12),
            num_positions=config.get("n_positions", 1024),
            vocab_size=config.get("vocab_size", 50257),
            tied_head=config.get("tie_word_embeddings", True),
        )

    @property
    def num_embedding_parameters(self) -> int:
        return self.vocab_size * self.width

    @property
    def num_layer_parameters(self) -> int:
        attention = 4 * self.width**2 + 4 * self.width
        mlp = 2 * self.width * self.mlp_width + self.mlp_width + self.width
        norms = 4 * self.width
        return attention + mlp + norms

    @property
    def num_parameters(self) -> int:
        embeddings = self.num_embedding_parameters * (1 if self.tied_head else 2)
        positions = self.num_positions * self.width
        final_norm = 2 * self.width
        return embeddings + positions + self.num_layers * self.num_layer_parameters + final_norm

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """By transformers' names, in the model's order. A tied head is not listed."""
        width, embedding = self.width, (self.vocab_size, self.width)
        modules: dict[str, tuple[int, ...]] = {}
        for layer in range(self.num_layers):
            sizes = {
                "ln_1": (width,),
                "attn.c_attn": (width, 3 * width),
                "attn.c_proj": (width, width),
                "ln_2": (width,),
                "mlp.c_fc": (width, self.mlp_width),
                "mlp.c_proj": (self.mlp_width, width),
            }
            modules |= {f"h.{layer}.{name}": size for name, size in sizes.items()}
        shapes: dict[str, tuple[int, ...]] = {
            "transformer.wte.weight": embedding,
            "transformer.wpe.weight": (self.num_positions, width),
        }
        for name, size in (modules | {"ln_f": (width,)}).items():
            shapes |= {f"transformer.{name}.weight": size, f"transformer.{name}.bias": size[-1:]}
        return shapes if self.tied_head else shapes | {"lm_head.weight": embedding}
