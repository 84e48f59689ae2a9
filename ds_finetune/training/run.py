"""A rank's whole run: load, train, export, check."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_finetune.data.dataset import Dataset
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.stopping import StopRequest
from ds_finetune.training.control import Control
from ds_finetune.training.engine import Engine
from ds_finetune.training.export import Checksums, reload_checked, write_model
from ds_finetune.training.host import return_freed_memory
from ds_finetune.training.loop import Loop
from ds_finetune.training.peaks import measure_peaks, own_peak_bytes
from ds_finetune.training.pretrained import load_pretrained
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.reporter import Reporter
from ds_finetune.training.sampling import record_sample
from ds_finetune.training.saving import load_checkpoint


def run_rank(folder: RunFolder, record: RunRecord, dataset: Dataset, ranks: Ranks, stop: StopRequest) -> None:
    """The first rank ends by recording a stop or the export."""
    reporter = Reporter(folder, ranks)
    if ranks.is_first and record.sample_prompt and not record.start.step:
        base = AutoModelForCausalLM.from_pretrained(record.start.weight_files[0].parent)
        record_sample(base, AutoTokenizer.from_pretrained(folder.tokenizer), record, folder, step=0)
        del base

    checksums = _train_and_write(folder, record, dataset, ranks, Control(folder, record, ranks, stop))
    return_freed_memory()
    torch.cuda.empty_cache()
    # This also waits until every rank has freed its share, so that the check adds nothing to the peak.
    peaks = measure_peaks(record.plan, ranks)
    if not ranks.is_first or checksums is None:
        return
    peak_before_check_bytes = own_peak_bytes()
    with reporter.busy("Checking that the model loads"):
        model, tokenizer = reload_checked(folder.staged_export, checksums)
        if record.sample_prompt:
            record_sample(model, tokenizer, record, folder, step=record.schedule.num_steps)
        folder.publish_export()
    peaks.host_bytes += own_peak_bytes() - peak_before_check_bytes
    # With a remote, the run is done only once its model is there.
    state = "running" if record.settings.remote else "done"
    folder.update(state=state, exported_step=record.schedule.num_steps, stop_reason=None, measured=peaks)


def _train_and_write(
    folder: RunFolder, record: RunRecord, dataset: Dataset, ranks: Ranks, control: Control
) -> Checksums | None:
    """The engine lives only inside this function. Returns None after a stop."""
    reporter = Reporter(folder, ranks)
    with reporter.busy(f"Loading the {'checkpoint' if record.start.step else 'model'}"):
        engine = Engine(record.model.config, record.settings, record.plan, record.deepspeed_config, ranks)
        engine.on_progress = reporter.beat
        if record.start.step:
            load_checkpoint(engine, folder.checkpoints.at(record.start.step), ranks)
        else:
            load_pretrained(engine.state, record.model, record.start.weight_files, ranks)
        return_freed_memory()
    try:
        if stop_reason := Loop(engine, dataset, folder, record, ranks).run(control):
            if ranks.is_first:
                folder.update(state="stopped", stop_reason=stop_reason)
            return None
        with reporter.busy("Writing the model"):
            # Each tensor is gathered by all ranks.
            tensors = (engine.state.get(name) for name in engine.state.shapes)
            if ranks.is_first:
                return write_model(folder.staged_export, record.model, folder.tokenizer, engine.state.shapes, tensors)
            for _ in tensors:
                pass
            return {}
    finally:
        engine.close()
