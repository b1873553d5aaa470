"""What a round costs on an H100, by the compiler's own program. benchmarks/speed/census.py says how it is counted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks" / "speed"
RECORDED = json.loads((BENCHMARKS / "census.json").read_text())
CASES = [*(case for case in RECORDED if "/" not in case), "cifar/bfloat16", "cifar/evaluated", "resnet18/pod 32"]
GOALS = {
    "cifar": {"launches": 400, "GB moved": 16, "waits": 0},
    "cifar/bfloat16": {"launches": 400, "GB moved": 9, "waits": 0},
    "mlp": {"launches": 1600, "GB moved": 2.4, "waits": 0},
}
SLACK = 1.03  # For another release of the compiler.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("census")]


@pytest.fixture(scope="module")
def counted():
    if not Path(sys.prefix, "cuda-compiler").is_dir():
        (pytest.fail if os.environ.get("REQUIRE_CUDA_COMPILER") else pytest.skip)("Run `make cuda-compiler` first.")
    plain = {name: value for name, value in os.environ.items() if name not in ("FEDJAX_LIB_CODE_PATH", "XLA_FLAGS")}
    command = [sys.executable, BENCHMARKS / "census.py", *CASES]
    lines = subprocess.run(command, env=plain, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {case: counts for line in lines for case, counts in json.loads(line).items()}


@pytest.mark.parametrize("case", CASES)
def test_no_count_has_grown(counted, case):
    counts = dict(counted[case])
    assert counts.pop("share of perfect scaling", 1) >= 0.85
    assert counts.get("unordered scatters", 0) == 0
    for name, count in counts.items():
        assert count <= min(RECORDED[case][name] * SLACK, GOALS.get(case, {}).get(name, float("inf"))), name
