"""What Intel publishes of its cards, in the Gaudi 3 white paper."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    memory: int
    bf16_flops: float  # the matrix engines' peak, per second
    fp8_flops: float


CARDS = {
    "gaudi2": Card("Gaudi2", 96 * 2**30, 432e12, 865e12),
    "gaudi3": Card("Gaudi3", 128 * 2**30, 1678e12, 1678e12),
}
