"""The demonstration's samples, drawn from a whole model on the CPU before and after training."""

from typing import Any

import torch

from ds_finetune.runs.files import append_line
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord

MAX_NEW_TOKENS = 60


def record_sample(model: Any, tokenizer: Any, record: RunRecord, folder: RunFolder, step: int) -> None:
    prompt_ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(record.sample_prompt)["input_ids"]]])
    torch.manual_seed(record.settings.seed)
    ids = model.generate(
        prompt_ids,
        attention_mask=torch.ones_like(prompt_ids),
        max_new_tokens=MAX_NEW_TOKENS,
        do_sample=True,
        top_k=20,
        temperature=0.8,
        repetition_penalty=1.1,
        pad_token_id=tokenizer.eos_token_id,
    )
    text = tokenizer.decode(ids[0], skip_special_tokens=True).strip()
    append_line(folder.samples_file, {"step": step, "text": text})
