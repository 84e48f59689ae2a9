"""Common NVIDIA cards. Rates are the datasheets' dense peaks; memory is what CUDA offers on an idle card."""

import re
from dataclasses import dataclass

from ds_finetune.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    compute_capability: tuple[int, int] | None  # None where it is not known
    tflops_16_bit: float  # with fp32 accumulation
    tflops_fp32: float
    memory_gb_per_second: float
    pcie_generation: int
    has_nvlink: bool = False


CARDS = {
    "1060": Card("GTX 1060", 5.9, (6, 1), 4.4, 4.4, 192, 3),
    "1080ti": Card("GTX 1080 Ti", 10.9, (6, 1), 11.3, 11.3, 484, 3),
    "p100": Card("P100", 15.8, (6, 0), 9.3, 9.3, 732, 3),
    "p40": Card("P40", 22.3, (6, 1), 11.8, 11.8, 346, 3),
    "v100-16gb": Card("V100 16 GB", 15.7, (7, 0), 125, 15.7, 900, 3, has_nvlink=True),
    "v100-32gb": Card("V100 32 GB", 31.7, (7, 0), 125, 15.7, 900, 3, has_nvlink=True),
    "t4": Card("T4", 14.7, (7, 5), 65, 8.1, 320, 3),
    "2060": Card("RTX 2060", 5.7, (7, 5), 26, 6.5, 336, 3),
    "2080ti": Card("RTX 2080 Ti", 10.7, (7, 5), 54, 13.4, 616, 3),
    "titan-rtx": Card("Titan RTX", 23.6, (7, 5), 130, 16.3, 672, 3),
    "3060": Card("RTX 3060", 11.7, (8, 6), 25, 12.7, 360, 4),
    "3080": Card("RTX 3080", 9.7, (8, 6), 59, 29.8, 760, 4),
    "3080ti": Card("RTX 3080 Ti", 11.7, (8, 6), 68, 34.1, 912, 4),
    "3090": Card("RTX 3090", 23.6, (8, 6), 71, 35.6, 936, 4),
    "a4000": Card("RTX A4000", 15.7, (8, 6), 77, 19.2, 448, 4),
    "a6000": Card("RTX A6000", 47.4, (8, 6), 155, 38.7, 768, 4),
    "a10": Card("A10", 22.0, (8, 6), 125, 31.2, 600, 4),
    "a40": Card("A40", 44.3, (8, 6), 150, 37.4, 696, 4),
    "a100-40gb": Card("A100 40 GB", 39.3, (8, 0), 312, 19.5, 1555, 4, has_nvlink=True),
    "a100-80gb": Card("A100 80 GB", 79.1, (8, 0), 312, 19.5, 2039, 4, has_nvlink=True),
    "4060ti-16gb": Card("RTX 4060 Ti 16 GB", 15.6, (8, 9), 44, 22.1, 288, 3),  # 8 lanes of PCIe 4
    "4070": Card("RTX 4070", 11.6, (8, 9), 58, 29.1, 504, 4),
    "4080": Card("RTX 4080", 15.6, (8, 9), 97, 48.7, 717, 4),
    "4090": Card("RTX 4090", 23.5, (8, 9), 165, 82.6, 1008, 4),
    "l4": Card("L4", 22.0, (8, 9), 121, 30.3, 300, 4),
    "l40s": Card("L40S", 44.3, (8, 9), 362, 91.6, 864, 4),
    "h100": Card("H100", 79.1, (9, 0), 989, 67, 3350, 5, has_nvlink=True),
    "h200": Card("H200", 139.0, (9, 0), 989, 67, 4800, 5, has_nvlink=True),
}
GENERIC_CARD = Card("CUDA card", 0, None, 54, 13.4, 616, 3)  # as fast as a 2080 Ti

_FILLER = re.compile(r"nvidia|geforce|tesla|quadro|[rg]tx|[^a-z0-9]")


def card_named(name: str) -> Card:
    """Spelt in any usual way. Of several sizes, a bare name means the smallest."""
    wanted, size_gb = _kind_and_size(name)
    for key, card in CARDS.items():
        # CUDA offers up to a tenth less than the box says.
        if wanted == _kind_and_size(key)[0] and (size_gb is None or 0.9 * size_gb <= card.memory_gib <= size_gb):
            return card
    advice = did_you_mean(name.lower(), CARDS, otherwise=f"The known ones are {', '.join(CARDS)}.")
    raise InputError(f"--gpu {name} is not a known card.\n{advice} For another, give only --gpu-memory.")


def known_card(reported_name: str, compute_capability: tuple[int, int]) -> Card | None:
    """The card that the driver's name stands for."""
    words = re.findall(r"[a-z0-9]+", re.sub(r" ti\b", "ti", reported_name.lower()))
    named = (card for key, card in CARDS.items() if key.partition("-")[0] in words)
    return next((card for card in named if card.compute_capability == compute_capability), None)


def card_like(reported_name: str, compute_capability: tuple[int, int]) -> Card:
    """For its speed: the known card, or else the slowest of its generation or of the last one before it."""
    if card := known_card(reported_name, compute_capability):
        return card
    generations = [card.compute_capability for card in CARDS.values() if card.compute_capability]
    nearest = max((each for each in generations if each <= compute_capability), default=min(generations))
    alike = [card for card in CARDS.values() if card.compute_capability == nearest]
    return min(alike, key=lambda card: card.tflops_16_bit)


def _kind_and_size(name: str) -> tuple[str, int | None]:
    kind, size_gb = name.lower(), None
    if size := re.search(r"[-_ ](\d+) ?gi?b?$", kind):
        kind, size_gb = kind[: size.start()], int(size[1])
    return _FILLER.sub("", kind), size_gb
