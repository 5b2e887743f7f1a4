"""The values of `model.kernel`. They have their own module so that reading a config imports no torch."""

from typing import Literal, get_args

KernelName = Literal["auto", "reference", "fused_cpu", "grouped_mm", "fused_cuda", "triton", "megablocks"]

BACKEND_NAMES: tuple[str, ...] = get_args(KernelName)[1:]
