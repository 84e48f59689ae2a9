"""A rank's whole run: load, train, export, check."""

import torch

from ds_finetune.data.dataset import Dataset
from ds_finetune.runs.card import model_card
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.record import RunRecord
from ds_finetune.stopping import StopRequest
from ds_finetune.training.control import Control
from ds_finetune.training.engine import Engine
from ds_finetune.training.host import return_freed_memory
from ds_finetune.training.loop import Loop
from ds_finetune.training.peaks import measure_peaks, own_peak_bytes
from ds_finetune.training.ranks import Ranks
from ds_finetune.training.reporter import Reporter
from ds_finetune.training.starting import load_weights
from ds_finetune.weights.export import Checksums, reload_checked, write_model
from ds_finetune.weights.merging import MergedWeights
from ds_finetune.weights.pretrained import PretrainedWeights


def run_rank(folder: RunFolder, record: RunRecord, dataset: Dataset, ranks: Ranks, stop: StopRequest) -> None:
    """The first rank ends by recording a stop or the export."""
    reporter = Reporter(folder, ranks)
    checksums = _train_and_write(folder, record, dataset, ranks, Control(folder, record, ranks, stop))
    return_freed_memory()
    torch.cuda.empty_cache()
    # This also waits until every rank has freed its share, so that the check adds nothing to the peak.
    peaks = measure_peaks(ranks)
    if not ranks.is_first or checksums is None:
        return
    peak_before_check_bytes = own_peak_bytes()
    with reporter.busy("Checking that the model loads"):
        reload_checked(folder.staged_export, checksums)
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
        engine = Engine(
            record.model.config, record.model.tuning, record.settings, record.plan, record.deepspeed_config, ranks
        )
        engine.on_progress = reporter.beat
        load_weights(engine, folder, record, ranks)
        return_freed_memory()
    try:
        if stop_reason := Loop(engine, dataset, folder, record, ranks).run(control):
            if ranks.is_first:
                folder.update(state="stopped", stop_reason=stop_reason)
            return None
        with reporter.busy("Writing the model"):
            return _write(engine, folder, record, ranks)
    finally:
        engine.close()


def _write(engine: Engine, folder: RunFolder, record: RunRecord, ranks: Ranks) -> Checksums:
    """All ranks gather each trained tensor, and the first writes it."""
    model = record.model
    pretrained = (
        PretrainedWeights(model, record.start.weight_files) if ranks.is_first and model.tuning.is_partial else None
    )
    weights = MergedWeights(model, engine.state.get, pretrained)
    if not ranks.is_first:
        for _ in weights:
            pass
        return {}
    card = model_card(model, record.schedule.num_steps, folder.read(), read_lines(folder.metrics_file))
    return write_model(folder.staged_export, model, folder.tokenizer, weights, card)
