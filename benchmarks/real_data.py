"""Fine-tunes real models on real data, and scores them before and after with stock transformers.

    DS_FINETUNE_DATA=folder python -m benchmarks.real_data

The folder holds shakespeare.txt and gsm8k_test.jsonl; docs/development.md names their origins.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.one_launch import ROOT

BIN = Path(sys.executable).parent
SHAKESPEARE_LIMIT = 4.04


@torch.no_grad()
def loss_in_blocks(model_name: str | Path, text: str, block_size: int) -> float:
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids[0]
    blocks = ids[: len(ids) // block_size * block_size].view(-1, 1, block_size)
    model = AutoModelForCausalLM.from_pretrained(model_name)
    return sum(model(block, labels=block).loss.item() for block in blocks) / len(blocks)


def shakespeare(data: Path, scratch: Path) -> dict:
    text, model, run = (data / "shakespeare.txt").read_text(), "distilbert/distilgpt2", scratch / "shakespeare"
    (scratch / "start.txt").write_text(text[:200_000])
    command = [
        *(BIN / "deepspeed", "--num_gpus", 2, ROOT / "launch/train.py", "--ds", ROOT / "ds_configs/zero3.json"),
        *("--model", model, "--train-file", scratch / "start.txt", "--block-size", 128, "--global-batch-size", 4),
        *("--lr-schedule", "constant", "--learning-rate", 5e-5, "--max-steps", 30, "--output-dir", run),
    ]
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
    return {when: loss_in_blocks(name, text[-12_000:], 128) for when, name in (("before", model), ("after", run))}


def gsm8k(data: Path, scratch: Path) -> dict:
    command = [
        *(BIN / "ds-finetune", "train", "--json", "--model", "openai-community/gpt2"),
        *("--train-file", data / "gsm8k_test.jsonl", "--block-size", 512, "--global-batch-size", 2),
        *("--max-steps", 15, "--validation-fraction", 0.02, "--output-dir", scratch / "gsm8k"),
    ]
    result = json.loads(subprocess.check_output(list(map(str, command))))
    return {"before": result["initial_eval_loss"], "after": result["final_eval_loss"]}


def main() -> int:
    data = Path(os.environ["DS_FINETUNE_DATA"])
    with tempfile.TemporaryDirectory() as scratch:
        results = {task.__name__: task(data, Path(scratch)) for task in (shakespeare, gsm8k)}
    print(json.dumps(results, indent=2))
    return 0 if results["shakespeare"]["after"] <= SHAKESPEARE_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
