"""The cards that `horizon plan --gpu` knows, with their published figures. docs/memory.md names the sources."""

import re
from dataclasses import dataclass

from horizon.config.schema import shown
from horizon.errors import UsageError

_BRAND_WORDS = re.compile(
    r"nvidia|geforce|tesla|rtx|generation|blackwell|(server|workstation)[ _-]edition|(sxm|hbm)(\de?(?!\d))?"
)
"""The parts of a name in `nvidia-smi` that tell no two of these cards apart."""


@dataclass(frozen=True)
class Card:
    """One model of GPU, in one size."""

    model: str
    sold_gb: int
    memory_mib: int
    """The total in `nvidia-smi`. Error correction takes a part of some cards' memory."""
    bf16_tflops: float
    """Dense, with fp32 accumulation. 0 for a card without bf16."""
    fp32_tflops: float
    memory_gb_per_second: float
    pcie_generation: int
    pcie_lanes: int = 16
    fp8: bool = False
    nvlink: bool = False
    """Whether several in one host are linked by it as a rule."""

    @property
    def title(self) -> str:
        return f"{self.model} {self.sold_gb}GB"

    @property
    def name(self) -> str:
        """For `--gpu`. It has the size only if the model comes in several."""
        sizes = sum(card.model == self.model for card in CARDS)
        words = self.model.lower().replace(" ", "" if self.model.startswith("RTX") else "-")
        return f"{words}-{self.sold_gb}gb" if sizes > 1 else words


CARDS = (
    # A model's name alone stands for the first of its sizes.
    Card("RTX 3060", 12, 12288, 25.5, 12.7, 360, 4),
    Card("RTX 3070", 8, 8192, 40.6, 20.3, 448, 4),
    Card("RTX 3080", 10, 10240, 59.5, 29.8, 760, 4),
    Card("RTX 3080", 12, 12288, 61.3, 30.6, 912, 4),
    Card("RTX 3080 Ti", 12, 12288, 68.2, 34.1, 912, 4),
    Card("RTX 3090", 24, 24576, 71.2, 35.6, 936, 4),
    Card("RTX 3090 Ti", 24, 24576, 80, 40, 1008, 4),
    Card("RTX 4060", 8, 8192, 30.2, 15.1, 272, 4, 8, fp8=True),
    Card("RTX 4060 Ti", 16, 16384, 44.1, 22.1, 288, 4, 8, fp8=True),
    Card("RTX 4060 Ti", 8, 8192, 44.1, 22.1, 288, 4, 8, fp8=True),
    Card("RTX 4070", 12, 12288, 58.3, 29.1, 504, 4, fp8=True),
    Card("RTX 4070 Super", 12, 12288, 71, 35.5, 504, 4, fp8=True),
    Card("RTX 4070 Ti", 12, 12288, 80.2, 40.1, 504, 4, fp8=True),
    Card("RTX 4070 Ti Super", 16, 16384, 88.2, 44.1, 672, 4, fp8=True),
    Card("RTX 4080", 16, 16384, 97.5, 48.7, 717, 4, fp8=True),
    Card("RTX 4080 Super", 16, 16384, 104.5, 52.2, 736, 4, fp8=True),
    Card("RTX 4090", 24, 24564, 165.2, 82.6, 1008, 4, fp8=True),
    Card("RTX 5060 Ti", 16, 16384, 47.4, 23.7, 448, 5, 8, fp8=True),
    Card("RTX 5060 Ti", 8, 8192, 47.4, 23.7, 448, 5, 8, fp8=True),
    Card("RTX 5070", 12, 12288, 62, 31, 672, 5, fp8=True),
    Card("RTX 5070 Ti", 16, 16384, 88, 44, 896, 5, fp8=True),
    Card("RTX 5080", 16, 16384, 113, 56, 960, 5, fp8=True),
    Card("RTX 5090", 32, 32768, 210, 105, 1792, 5, fp8=True),
    Card("RTX A4000", 16, 16384, 77, 19.2, 448, 4),
    Card("RTX A5000", 24, 24576, 111, 27.8, 768, 4),
    Card("RTX A6000", 48, 49152, 155, 38.7, 768, 4),
    Card("RTX 6000 Ada", 48, 49152, 364, 91.1, 960, 4, fp8=True),
    Card("RTX PRO 6000", 96, 97887, 503.8, 125, 1792, 5, fp8=True),
    Card("T4", 16, 15360, 0, 8.1, 320, 3),
    Card("V100", 16, 16384, 0, 15.7, 900, 3, nvlink=True),
    Card("V100", 32, 32768, 0, 15.7, 900, 3, nvlink=True),
    Card("A10", 24, 22731, 125, 31.2, 600, 4),
    Card("A10G", 24, 23028, 70, 35, 600, 4),
    Card("A40", 48, 46068, 150, 37.4, 696, 4),
    Card("L4", 24, 23034, 121, 30.3, 300, 4, fp8=True),
    Card("L40", 48, 46068, 181, 90.5, 864, 4, fp8=True),
    Card("L40S", 48, 46068, 362, 91.6, 864, 4, fp8=True),
    Card("A100", 80, 81920, 312, 19.5, 2039, 4, nvlink=True),
    Card("A100", 40, 40960, 312, 19.5, 1555, 4, nvlink=True),
    Card("A100 PCIe", 80, 81920, 312, 19.5, 1935, 4),
    Card("A100 PCIe", 40, 40960, 312, 19.5, 1555, 4),
    Card("H100", 80, 81559, 989, 67, 3350, 5, fp8=True, nvlink=True),
    Card("H100 PCIe", 80, 81559, 756, 51, 2000, 5, fp8=True),
    Card("H100 NVL", 94, 95830, 835, 60, 3900, 5, fp8=True),
    Card("H200", 141, 143771, 989, 67, 4800, 5, fp8=True, nvlink=True),
    Card("B200", 180, 183359, 2250, 66, 8000, 5, fp8=True, nvlink=True),
)


def find_card(name: str) -> Card:
    """By any usual spelling: `4090`, `RTX 4090`, `a100-40g` or `NVIDIA A100-SXM4-40GB`."""
    wanted = _letters(name)
    # Most cards come only for PCIe, so that their names here do not say so.
    for spelling in (wanted, wanted.removesuffix("pcie")):
        for card in CARDS:
            sizes = ["", *(f"{card.sold_gb}{unit}" for unit in ("", "g", "gb", "gib"))]
            if any(spelling == _letters(f"{card.model} {size}") for size in sizes):
                return card
    raise UsageError(
        f"--gpu does not know {shown(name)}: choose from {', '.join(card.name for card in CARDS)}. "
        "For another card, name a similar one that is no smaller, and set offload.gpu_memory."
    )


def _letters(name: str) -> str:
    """With `pcie` last, since it is written both before the size and after it."""
    letters = re.sub(r"[^a-z0-9]", "", _BRAND_WORDS.sub("", name.lower()))
    return letters.replace("pcie", "") + "pcie" * ("pcie" in letters)
