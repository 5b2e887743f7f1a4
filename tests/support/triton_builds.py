"""`python -m tests.support.triton_builds 90` compiles every Triton launch for a GPU that is not there.

The backend runs forward and backward at the sizes of an XL block, and each launch is compiled with its real
arguments instead of started. One line of JSON describes each binary.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from moediff.kernels.plan import Choice
from moediff.kernels.routing import TorchRouting
from moediff.kernels.selection import FUSED_DTYPES
from moediff.kernels.triton.backend import TritonBackend
from moediff.kernels.weights import Weights
from moediff.models.presets import PRESETS
from tests.support.kernels import MLPS

SAMPLES, LENGTH, SIZE, WIDTH, EXPERTS = 2, 256, 1152, 2304, 12
INSTRUCTIONS = ("mma.sync", "wgmma.mma_async", "tcgen05.mma", "cp.async")


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def launch_mlps(backend, dtype, stored, swiglu, bias):
    def weights(*stack):
        up, down = (*stack, (1 + swiglu) * WIDTH, SIZE), (*stack, SIZE, WIDTH)
        shapes = [up, up[:-1], down, down[:-1]] if bias else [up, None, down, None]
        return Weights._make(shape and empty(*shape, dtype=stored) for shape in shapes)

    tokens = SAMPLES * LENGTH
    x = empty(tokens, SIZE, dtype=dtype)
    outputs = [backend.mlp(x, weights())]
    for count, base in (EXPERTS, None), (1, x):
        plan = backend.plan(Choice(torch.zeros(tokens, 1, dtype=torch.long), empty(tokens, 1), count, tokens))
        outputs += [backend.experts(x, plan, weights(count), base), backend.combine(x, plan, base)]
    torch.autograd.backward(outputs, [x.detach()] * len(outputs))


def launch_stream(backend, dtype, size):
    stream, terms = empty(SAMPLES, LENGTH, size), empty(SAMPLES, size)
    for gain in None, empty(size), empty(size, dtype=dtype):
        tokens = backend.modulate(stream, terms, terms, dtype, gain)
        backend.add_gated(stream, terms, tokens).backward(stream.detach())


def launch_rotations(backend, dtype, heads, width):
    qkv, table = empty(SAMPLES, LENGTH, 3, heads, width, dtype=dtype), torch.empty(1, LENGTH, width // 2, 2)
    for gain, angles in (None, table), (empty(width), None), (empty(width, dtype=dtype), table):
        parts = backend.rotate(qkv, gain, gain, angles)
        torch.autograd.backward(parts, [part.detach() for part in parts])


def describe(kernel, dtype):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return {
        "name": kernel.name,
        "dtype": str(dtype).removeprefix("torch."),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "instructions": [name for name in INSTRUCTIONS if name in kernel.asm["ptx"]],
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    backend, run, seen = TritonBackend(TorchRouting()), triton.JITFunction.run, set()

    def compile_only(*arguments, warmup, **keywords):
        kernel = run(*arguments, warmup=True, **keywords)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(describe(kernel, dtype)), flush=True)

    with patch.object(triton.JITFunction, "run", compile_only):
        for dtype in FUSED_DTYPES:
            for stored, mlp in product({torch.float32, dtype}, MLPS.values()):
                launch_mlps(backend, dtype, stored, *mlp)
            for size in {preset["hidden_size"] for preset in PRESETS.values()}:
                launch_stream(backend, dtype, size)
            for heads in {
                (preset["num_heads"], preset["hidden_size"] // preset["num_heads"])
                for preset in PRESETS.values()
            }:
                launch_rotations(backend, dtype, *heads)


if __name__ == "__main__":
    main(int(sys.argv[1]))
