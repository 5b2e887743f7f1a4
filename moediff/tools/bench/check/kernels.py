"""Every backend against the reference in each precision, and the time that an MoE layer takes on each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from moediff.distributed.device import hardware_name
from moediff.kernels.approval import NEED_APPROVAL, record_faults, recorded_faults
from moediff.kernels.extension import UnavailableError
from moediff.kernels.names import BACKEND_NAMES
from moediff.kernels.selection import load_backend
from moediff.kernels.self_check import REPEATS, SMALL_SIZES, Size, awkward_cases, trials
from moediff.kernels.trial import Trial, random_experts
from moediff.moe.config import ROUTERS
from moediff.tools.bench import output
from moediff.tools.bench.cases import Sweep
from moediff.tools.bench.check.context import Context
from moediff.tools.bench.measuring import Bench
from moediff.tools.bench.sweeping import run_sweep

DTYPES = torch.bfloat16, torch.float16, torch.float32  # bf16 comes first, as most runs use it.
XL_SIZE, REHEARSAL_SIZE = Size(64, 256, 1152, 2304, 12), Size(2, 64, 32, 48, 4)


def check_kernels(context: Context) -> None:
    """Each precision's verdicts are recorded for `model.kernel=auto` as soon as they are known."""
    device, card = context.cluster.device, hardware_name(context.cluster.device)
    backends = {}
    for name in BACKEND_NAMES[1:]:
        try:
            backends[name] = load_backend(name, device)
        except UnavailableError as error:
            context.say(f"- {name} is not available: {error}.")
    for dtype in DTYPES:
        # Withdraw earlier approvals first, in case this check crashes.
        record_faults(card, dtype, dict.fromkeys(NEED_APPROVAL, "`moediff bench check` did not finish"))
        faults: dict[str, str | None] = dict.fromkeys(backends)
        count = 0
        for title, trial in _trials(XL_SIZE if context.on_gpu else REHEARSAL_SIZE, device, dtype):
            count += 1
            for name, backend in backends.items():
                if fault := trial.fault(backend, REPEATS - 1):
                    faults[name] = f"{title}: {fault}"
                    context.judge(name, False, f"{title}: {fault}")
        for name in (name for name in backends if not faults[name]):
            context.judge(
                name, True, f"{count} trials in {dtype}, with the same bits in {REPEATS} runs of each"
            )
        record_faults(card, dtype, faults)


def _trials(typical: Size, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    cases = awkward_cases(SMALL_SIZES)
    for name, by_expert in ("token choice", False), ("expert choice", True):
        expert = random_experts(typical.samples * typical.length, typical.experts, 1, by_expert)
        cases.append((f"{name} at full size", typical, expert))
    return trials(cases, device, dtype)


def time_layers(context: Context) -> None:
    card, dtype = hardware_name(context.cluster.device), torch.bfloat16
    faults: Mapping[str, str | None] = recorded_faults(card, dtype)
    bench = Bench(context.cluster, dtype, 11, [], barred=frozenset(filter(faults.get, faults)))
    sweep = Sweep("experts", "promoe_xl", [16_384], ROUTERS, [], [], [], [])
    if not context.on_gpu:
        bench, sweep = replace(bench, rounds=3), replace(sweep, tokens=[256], widths=[16])
    for result in run_sweep(bench, sweep, context.out):
        context.say(output.table(result))
        for name in sorted(set(result.faulty) & set(BACKEND_NAMES)):
            context.judge(name, False, result.left_out[name])
            record_faults(card, dtype, {**recorded_faults(card, dtype), name: result.left_out[name]})
    context.say("![](experts.png)")
