"""The baseline: stock Trainer with DeepSpeed, set up as well as its documentation allows. torchrun starts it.

It has SDPA attention, DeepSpeed's CPU Adam, buckets of our size, no cache, text joined into full rows as
run_clm.py does, and records padded to the longest in their batch. It does not evaluate.
"""

import json
import sys
import time
from pathlib import Path

import datasets
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.contest import Job, StockPlan


def load_rows(job: Job, tokenizer) -> datasets.Dataset:
    if job.file.suffix == ".jsonl":
        records = datasets.Dataset.from_json(str(job.file))
        start, end = tokenizer.bos_token, tokenizer.eos_token
        return records.map(
            lambda batch: tokenizer(
                [start + text + end for text in batch["text"]], truncation=True, max_length=job.block_size
            ),
            batched=True,
            remove_columns=records.column_names,
        )
    ids = tokenizer(job.file.read_text())["input_ids"]
    starts = range(0, len(ids) - job.block_size + 1, job.block_size)
    return datasets.Dataset.from_dict({"input_ids": [ids[start : start + job.block_size] for start in starts]})


def deepspeed_config(plan: StockPlan, width: int) -> dict:
    zero = {"stage": plan.zero_stage, "reduce_bucket_size": 8 * width**2}
    if plan.zero_stage == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto")
    if plan.offload != "none":  # otherwise Trainer's own fused AdamW, as DeepSpeed's would need nvcc
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        config["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    if plan.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    # A low first scale, since a skipped update would count as trained.
    fp16 = {"enabled": "auto", "initial_scale_power": 8}
    return config | {"zero_optimization": zero, "fp16": fp16, "bf16": {"enabled": "auto"}}


class Recording(TrainerCallback):
    """Writes the lines that ds-finetune does, so that one reader serves both."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.num_targets = folder, 0

    def on_step_end(self, args, state, control, **_):
        gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
        tokens, self.num_targets = int(self.num_targets), 0
        self._write("metrics.jsonl", step=state.global_step, tokens=tokens, gpu_memory_bytes=gpu_bytes)

    def on_save(self, args, state, control, **_):
        self._write("events.jsonl", step=state.global_step, kind="save")

    def _write(self, name: str, **values) -> None:
        with (self.folder / name).open("a") as file:
            print(json.dumps(values | {"time": time.time()}), file=file)


def train(job: Job, plan: StockPlan, folder: Path, num_steps: int, *, saves: bool) -> None:
    on_cuda = torch.cuda.is_available()
    if on_cuda and job.tensor_cap_bytes:
        torch.cuda.set_per_process_memory_fraction(job.tensor_cap_bytes / torch.cuda.mem_get_info()[1])
    arguments = TrainingArguments(
        output_dir=str(folder),
        deepspeed=deepspeed_config(plan, AutoConfig.from_pretrained(job.model).n_embd),
        per_device_train_batch_size=plan.micro_batch_size,
        gradient_accumulation_steps=job.stock_batch_size // plan.micro_batch_size,
        gradient_checkpointing=plan.recomputes,
        fp16=job.precision == "fp16",
        bf16=job.precision == "bf16",
        max_steps=num_steps,
        save_strategy="steps" if saves else "no",
        save_steps=num_steps,
        seed=job.seed,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=on_cuda,
    )
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), job.dropout)
    model = AutoModelForCausalLM.from_pretrained(job.model, attn_implementation="sdpa", use_cache=False, **dropout)
    recording = Recording(folder)

    def collate(rows):
        batch = tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    class Counting(Trainer):
        def training_step(self, model, inputs, *more, **named):
            assert self.deepspeed.zero_optimization_stage() == plan.zero_stage
            assert not self.deepspeed.skipped_steps
            recording.num_targets += (inputs["labels"][:, 1:] != -100).sum()
            return super().training_step(model, inputs, *more, **named)

    trainer = Counting(model, arguments, collate, load_rows(job, tokenizer), callbacks=[recording])
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")) or None)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    job_json, plan_json, folder_name, steps, saving = sys.argv[1:]
    train(
        Job.model_validate_json(job_json),
        StockPlan.model_validate_json(plan_json),
        Path(folder_name),
        int(steps),
        saves=saving == "save",
    )
