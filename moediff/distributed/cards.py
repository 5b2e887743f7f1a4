"""The GPUs that moediff knows, by the figures in NVIDIA's data sheets."""

from typing import NamedTuple

PCIE_4, PCIE_5 = 32, 64


class Card(NamedTuple):
    name_part: str  # A part of the name that the driver reports.
    gib: float
    tflops: float  # The dense 16-bit peak, with fp32 accumulation.
    tf32_tflops: float
    fp32_tflops: float
    link: float  # GB/s in one direction to the other GPUs of its node: NVLink, or else PCIe.


# The first card whose `name_part` matches is chosen, so variants are listed before their base names.
CARDS = {
    "a100-40": Card("A100-SXM4-40GB", 40, 312, 156, 19.5, 300),
    "a100-pcie-40": Card("A100-PCIE-40GB", 40, 312, 156, 19.5, PCIE_4),
    "a100-pcie-80": Card("A100 80GB PCIe", 80, 312, 156, 19.5, PCIE_4),
    "a100-80": Card("A100", 80, 312, 156, 19.5, 300),
    "h100-pcie": Card("H100 PCIe", 80, 756, 378, 51, PCIE_5),
    "h100-nvl": Card("H100 NVL", 93, 835, 417, 60, PCIE_5),
    "h100": Card("H100", 80, 989, 495, 67, 450),
    "h200-nvl": Card("H200 NVL", 140, 835, 417, 60, PCIE_5),
    "h200": Card("H200", 140, 989, 495, 67, 450),
    "b200": Card("NVIDIA B200", 179, 2250, 1100, 75, 900),
    "l40s": Card("L40S", 45, 362, 183, 91.6, PCIE_4),
    "rtx3090": Card("RTX 3090", 24, 71, 35.6, 35.6, PCIE_4),
    "rtx4090": Card("RTX 4090", 24, 165, 82.6, 82.6, PCIE_4),
    "rtx5090": Card("RTX 5090", 32, 210, 105, 105, PCIE_5),
}


def find_card(hardware: str) -> Card | None:
    """The card that the driver calls `hardware`, if moediff knows it."""
    return next((card for card in CARDS.values() if card.name_part in hardware), None)
