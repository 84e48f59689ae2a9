"""A rank's whole run: load, train, export, check."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_finetune.data.dataset import Dataset
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Engine
from ds_finetune.training.export import reload_checked, write_weights
from ds_finetune.training.host import return_freed_memory
from ds_finetune.training.loop import Reporter, run_updates
from ds_finetune.training.peaks import measure_peaks, own_peak_bytes
from ds_finetune.training.pretrained import load_pretrained
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.sampling import record_sample


def run_rank(folder: RunFolder, record: RunRecord, dataset: Dataset, ranks: Ranks) -> None:
    reporter = Reporter(folder, ranks)
    reporter.activity("Loading the model")
    if ranks.is_first and record.sample_prompt:
        tokenizer = AutoTokenizer.from_pretrained(folder.staged_export)
        base_folder = record.model.weight_files[0].parent
        record_sample(AutoModelForCausalLM.from_pretrained(base_folder), tokenizer, record, folder, step=0)

    checksums = _train_and_write(folder, record, dataset, ranks, reporter)
    return_freed_memory()
    torch.cuda.empty_cache()
    # Waits until every rank has freed its share, so that the check adds nothing to the peak.
    peaks = measure_peaks(record.plan, ranks)
    peak_before_check_bytes = own_peak_bytes()

    if ranks.is_first:
        reporter.activity("Checking that the model loads")
        model, tokenizer = reload_checked(folder.staged_export, checksums)
        if record.sample_prompt:
            record_sample(model, tokenizer, record, folder, step=record.schedule.num_steps)
        folder.publish_export()
        peaks.host_bytes += own_peak_bytes() - peak_before_check_bytes
        folder.update(state="done", activity=None, measured=peaks)


def _train_and_write(
    folder: RunFolder, record: RunRecord, dataset: Dataset, ranks: Ranks, reporter: Reporter
) -> dict[str, int]:
    """The engine lives only inside this function."""
    engine = Engine(record.model.config, record.settings, record.plan, record.deepspeed_config, ranks)
    try:
        load_pretrained(engine.weights, record.model, ranks)
        return_freed_memory()
        run_updates(engine, dataset, record, reporter)
        reporter.activity("Writing the model")
        return write_weights(engine.weights, folder.staged_export, ranks)
    finally:
        engine.close()
