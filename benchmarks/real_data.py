"""Fine-tunes real models on real data, and scores them before and after with stock transformers.

    DS_FINETUNE_DATA=folder python -m benchmarks.real_data [TASK ...]

docs/development.md names the files that the folder holds.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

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


def run_command(*arguments: object) -> dict:
    return json.loads(subprocess.check_output([BIN / "ds-finetune", *map(str, arguments), "--json"]))


def losses(result: dict) -> dict:
    return {"before": result["initial_eval_loss"], "after": result["final_eval_loss"]}


def gsm8k(data: Path, scratch: Path, model: str = "openai-community/gpt2", num_steps: int = 15) -> dict:
    return losses(
        run_command(
            *("train", "--model", model, "--train-file", data / "gsm8k_test.jsonl", "--block-size", 512),
            *("--global-batch-size", 2, "--max-steps", num_steps, "--validation-fraction", 0.02),
            *("--output-dir", scratch / "gsm8k", "--overwrite-output-dir"),
        )
    )


def answers(data: Path, scratch: Path) -> dict:
    result = gsm8k(data, scratch, "distilbert/distilgpt2", num_steps=20)
    question = "Tom has 3 boxes with 12 pencils in each. He gives away 5 pencils. How many are left?"
    samples = run_command("generate", scratch / "gsm8k", "--prompt", question, "--num-samples", 10, "--seed", 0)
    return result | {"ended_by_themselves": sum(sample["finished"] for sample in samples["samples"]), "of": 10}


def proteins(data: Path, scratch: Path) -> dict:
    """ProtGPT2's tokenizer on a small model with random weights."""
    model = scratch / "small"
    config = GPT2Config(n_layer=2, n_embd=64, n_head=2, n_positions=512, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(model)
    shutil.copy(data / "protgpt2-tokenizer/tokenizer.json", model)
    flags = ["--epochs", 1, "--global-batch-size", 4, "--learning-rate", 5e-3, "--output-dir", scratch / "family"]
    result = run_command("train", "--model", model, "--train-file", data / "luciferase_2250.fasta", *flags)
    designs = run_command("generate", scratch / "family", "--num-samples", 10, "--seed", 0)
    return losses(result) | {"designs": len(designs.pop("samples")), **designs}


def main() -> int:
    data = Path(os.environ["DS_FINETUNE_DATA"])
    tasks = {task.__name__: task for task in (shakespeare, gsm8k, answers, proteins)}
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: tasks[name](data, Path(scratch)) for name in sys.argv[1:] or tasks}
    print(json.dumps(results, indent=2))
    has_learned = all(result["after"] < result["before"] for result in results.values())
    return not has_learned or results.get("shakespeare", {}).get("after", 0) > SHAKESPEARE_LIMIT


if __name__ == "__main__":
    sys.exit(main())
