"""The GPU kernels compile without a GPU, and to the expected instructions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from moediff.files import bundled_folder
from moediff.kernels import triton as triton_package
from moediff.kernels.extension import compile_source, cuda_compiler
from tests.support.ranks import ROOT

# Compute capability → the most shared memory for a block, in KiB, and the tensor cores' instruction.
CARDS = {80: (163, "mma.sync"), 90: (227, "wgmma.mma_async"), 100: (227, "tcgen05.mma")}
PRODUCTS = {"_project", "_project_swiglu", "_hidden_backward", "_weight_gradient"}

pytestmark = [pytest.mark.gpu_build, pytest.mark.parametrize("capability", CARDS)]


def launched_kernels():
    sources = "".join(file.read_text() for file in Path(triton_package.__file__).parent.glob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE) + re.findall(r"_launch\((_\w+)", sources))


def test_triton_kernels_fit_the_card_and_use_its_tensor_cores(capability):
    command = [sys.executable, "-m", "tests.support.triton_builds", str(capability)]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=1200).splitlines()
    builds, (shared_limit, tensor_cores) = list(map(json.loads, lines)), CARDS[capability]

    assert {build["name"] for build in builds} == launched_kernels() > PRODUCTS
    for build in builds:
        assert build["spilled"] == 0, build
        assert build["shared"] <= shared_limit * 1024, build
        if build["name"] in PRODUCTS:
            assert {tensor_cores, "cp.async"} <= set(build["instructions"]), build


def test_routing_compiles_with_nvcc_and_registers_its_operators(capability, tmp_path):
    nvcc = cuda_compiler(capability)
    if not nvcc.is_installed:
        pytest.skip(nvcc.if_missing)
    verbose = nvcc._replace(flags=[*nvcc.flags, "-Xptxas", "-v"])
    report = compile_source(verbose, bundled_folder("csrc") / "routing.cpp", tmp_path / "routing.so")

    assert "warning" not in report
    for functor in ("Count", "ScanChunks", "ScanBins", "Place", "Permute", "Combine"):
        assert re.search(rf"entry function '\w+{functor}\w+' for 'sm_{capability}'", report)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    # Each library defines the same operators, so each gets a process of its own.
    load = "import sys, torch; torch.ops.load_library(sys.argv[1]); print(torch.ops.moediff_cuda.sum_slots)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", load, tmp_path / "routing.so"], text=True, timeout=120
    )
    assert loaded.strip() == "moediff_cuda.sum_slots"
