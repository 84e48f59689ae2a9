import pynvml
import pytest

from ds_finetune import InputError, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.launching.diagnosis import check_card
from ds_finetune.planning import gpus, hardware, host
from ds_finetune.planning.cards import card_like, card_named, known_card
from ds_finetune.planning.gpus import Gpu, detect_gpus, visible_gpus
from ds_finetune.units import GIB


def gpu(name="Tesla T4", capability=(7, 5), free_gib=14):
    return Gpu(name, f"GPU-{name}123", capability, 16 * GIB, free_gib * GIB)


@pytest.mark.parametrize(
    ("visible", "names"), [(None, "abc"), ("2,0", "ca"), ("GPU-b1, 0", "ba"), ("0,7,1", "a"), ("GPU-", "")]
)
def test_visible_devices(visible, names):
    assert "".join(each.name for each in visible_gpus([gpu(name) for name in "abc"], visible)) == names


@pytest.mark.parametrize(
    ("code", "has_card", "is_broken"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, True),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, True),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, True),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, False),
    ],
)
def test_a_broken_driver_does_not_pass_for_a_machine_without_gpus(monkeypatch, tmp_path, code, has_card, is_broken):
    def fail():
        raise pynvml.NVMLError(code)

    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x10de\n" if has_card else "0x8086\n")
    (tmp_path / "slot/class").write_text("0x030200\n")
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if is_broken:
        with pytest.raises(InputError, match="nvidia-smi"):
            detect_gpus()
    else:
        assert detect_gpus() == ()


def test_unequal_and_busy_cards_are_planned_for_as_the_oldest_and_the_fullest(cli, monkeypatch):
    cards = (gpu("NVIDIA GeForce RTX 3090", (8, 6), free_gib=7), gpu(free_gib=14))
    monkeypatch.setattr(hardware, "detect_gpus", lambda: cards)
    outcome = cli("estimate-memory", "--model", "gpt2", "--json")
    assert (outcome.json["plan"]["num_ranks"], outcome.json["plan"]["precision"]) == (2, "fp16")
    assert outcome.json["gpu"]["capacity_bytes"] == 7 * GIB
    assert "hold 9.00 GiB of GPU 0" in outcome.err
    assert "The cards differ" in outcome.err
    capped = hardware.find_hardware(RunConfig(gpu_memory="6GiB", gpus=1), Faults(), to_run=True)
    assert (capped.gpu_bytes, capped.card.compute_capability) == (6 * GIB, (8, 6))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("GTX 1080 Ti", "GTX 1080 Ti"),
        ("rtx-2080-ti", "RTX 2080 Ti"),
        ("Tesla V100", "V100 16 GB"),
        ("v100-32gb", "V100 32 GB"),
        ("a100", "A100 40 GB"),
        ("a10", "A10"),
        ("t4-16gb", "T4"),
        ("h100-80gb", "H100"),
    ],
)
def test_card_names(spelling, name):
    assert card_named(spelling).name == name


def test_a_detected_card_gets_the_speed_of_its_kind():
    assert card_like("NVIDIA GeForce RTX 3080 Ti", (8, 6)).name == "RTX 3080 Ti"
    assert card_like("Tesla V100-SXM2-16GB", (7, 0)).tflops_16_bit == 125
    assert card_like("NVIDIA GeForce GTX 1660", (7, 5)).name == "RTX 2060"
    assert card_like("A card to come", (12, 0)).name == "H100"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/memory.stat": f"anon {GIB}\nfile {GIB}"}),
        (
            "4:memory:/job/step",
            {"memory/job/memory.limit_in_bytes": 3 * GIB, "memory/job/memory.stat": f"total_rss {GIB}"},
        ),
    ],
)
def test_a_cgroup_above_ours_limits_the_host_and_cached_files_do_not(monkeypatch, tmp_path, line, files):
    for name, content in {"own": line, "job/step/memory.max": "max", "job/step/memory.stat": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert host.free_host_memory(0) == (2 * GIB, "left in this container or job")


@pytest.mark.parametrize("granted", [{"MEM_PER_NODE": 1024}, {"MEM_PER_CPU": 256, "CPUS_ON_NODE": 4}])
def test_slurm_limits_the_host(monkeypatch, granted):
    for name, value in granted.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert host.free_host_memory(0) == (GIB, "granted by Slurm")


def test_the_doctor_names_the_build_that_an_old_card_needs():
    pascal = gpu("NVIDIA GeForce GTX 1080 Ti", (6, 1))
    assert "cu126" in check_card(0, pascal, {"cuda": "13.0", "errors": ["no kernel image is available"]}).problem
    assert "CPU build" in check_card(0, gpu(), {"cuda": None, "errors": ["not compiled with CUDA"]}).problem
    assert check_card(0, pascal, {"cuda": "12.6", "errors": [None]}).problem is None


@pytest.mark.slow
def test_the_doctor_on_this_machine(cli, monkeypatch):
    report = cli("doctor", "--json").json
    assert [check["name"] for check in report["checks"]] == ["Driver", "Libraries", "Compiler", "RAM", "Disk"]
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    outcome = cli("doctor")
    assert outcome.code == 1
    assert "PROBLEM: Even distilgpt2" in outcome.out


def test_a_card_is_known_by_the_drivers_name():
    names = ("NVIDIA TITAN RTX", "NVIDIA GeForce RTX 2080 Ti", "Quadro RTX 5000")
    found = [known_card(name, (7, 5)) for name in names]
    assert [card and card.name for card in found] == ["Titan RTX", "RTX 2080 Ti", None]
