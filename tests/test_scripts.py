import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.one_launch import ROOT

ANY_SUPPORTED = "torch>=2.11,<2.15"
CU126 = "--index-url=https://download.pytorch.org/whl/cu126"


@pytest.mark.parametrize(
    ("cards", "arguments"),
    [
        ("No devices were found", ["torch==2.13.0"]),
        ("6.1, 580.65.06", [ANY_SUPPORTED, CU126]),
        ("8.6, 580.65.06\n7.0, 580.65.06", [ANY_SUPPORTED, CU126]),
        ("7.5, 550.54.15", [ANY_SUPPORTED, CU126]),
        ("7.5, 580.65.06", [ANY_SUPPORTED]),
        ("12.0, 590.44", [ANY_SUPPORTED]),
    ],
)
def test_set_up_picks_the_torch_build_for_the_card(tmp_path, cards, arguments):
    stand_in = tmp_path / "nvidia-smi"
    stand_in.write_text(f"#!/bin/sh\necho '{cards}'\n")
    stand_in.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output([ROOT / "scripts/torch-build"], env=environment, text=True).split() == arguments


@pytest.mark.slow
def test_the_gpu_check_in_its_tiny_mode():
    finished = subprocess.run([sys.executable, ROOT / "benchmarks/gpu_check.py", "--tiny"], timeout=900)
    checks = json.loads(Path("gpu_check.json").read_text())["checks"]
    assert finished.returncode == 0, checks
    assert {case["precision"] for case in checks["parity"]["cases"]} == {"fp16", "bf16"}
    for stage in (2, 3):
        check = checks[f"tiny ZeRO-{stage}"]
        plan = check["predicted"]["plan"]
        assert (plan["zero_stage"], plan["offload"]) == (stage, "optimizer")
        assert check["measured"]["tokens_per_second"] > 0
        assert check["measured"]["peaks"]["host_bytes"] > 0
    assert checks["tiny as one of 4"]["predicted"]["plan"]["num_ranks"] == 4
