"""The training that ds-finetune should amount to: plain PyTorch in fp64, one document at a time.

It shares no code with the package. Each update takes every document, so it needs no knowledge of packing.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel

IGNORED = -100


@dataclass
class Training:
    losses: list[float]
    grad_norms: list[float]
    eval_losses: list[float]  # before the first update and after the last
    weights: dict[str, torch.Tensor]


class Reference:
    def __init__(self, model_folder: Path, block_size: int, *, add_separator: bool) -> None:
        self.block_size = block_size
        self.tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
        self.model = GPT2LMHeadModel.from_pretrained(model_folder, attn_implementation="eager").double().eval()
        self.end_id = self.model.config.eos_token_id
        self.separator_id = self.model.config.vocab_size
        if add_separator:
            self.model.resize_token_embeddings(self.separator_id + 1, mean_resizing=False)
            embedding = self.model.transformer.wte.weight.data
            embedding[-1] = embedding[:-1].mean(0)

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.model.named_parameters()}

    def mean_loss(self, documents: list[str | tuple[str, str]]) -> torch.Tensor:
        total, num_targets = 0.0, 0
        for document in documents:
            if isinstance(document, str):
                given, trained = [self.end_id], self.tokenizer.encode(document).ids
            else:
                prompt, trained = (self.tokenizer.encode(text).ids for text in document)
                given = [*prompt, self.separator_id]
            inputs = torch.tensor(given + trained)
            labels = torch.tensor([IGNORED] * (len(given) - 1) + trained + [self.end_id])
            for piece, piece_labels in zip(inputs.split(self.block_size), labels.split(self.block_size), strict=True):
                logits = self.model(piece[None]).logits[0]
                total = total + torch.nn.functional.cross_entropy(logits, piece_labels, reduction="sum")
            num_targets += len(trained) + 1
        return total / num_targets

    def train(
        self, documents: list, held_out: list, rates: list[float], *, decay: float, clip: float, epsilon: float
    ) -> Training:
        parameters = list(self.model.parameters())
        groups = [
            {"params": [parameter for parameter in parameters if parameter.dim() > 1], "weight_decay": decay},
            {"params": [parameter for parameter in parameters if parameter.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, eps=epsilon)
        losses, grad_norms, eval_losses = [], [], [self.mean_loss(held_out).item()]
        for rate in rates:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.zero_grad()
            loss = self.mean_loss(documents)
            loss.backward()
            losses.append(loss.item())
            grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, clip or float("inf")).item())
            optimizer.step()
        eval_losses.append(self.mean_loss(held_out).item())
        return Training(losses, grad_norms, eval_losses, self.weights())
