import dataclasses
import enum
from collections.abc import Callable

Format = enum.Enum("Format", ["E4M3", "E5M2", "HYBRID"])


@dataclasses.dataclass
class DelayedScaling:
    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.E5M2
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"
    override_linear_precision: tuple = (False, False, False)
    scaling_factor_compute_algo: Callable | None = None
    reduce_amax: bool = True

    def __post_init__(self):
        assert self.fp8_format in (Format.E5M2, Format.HYBRID), f"{self.fp8_format} is not supported for training"
        assert not any(self.override_linear_precision), "No precision override is supported"
        if self.scaling_factor_compute_algo or self.amax_compute_algo not in ("most_recent", "max"):
            raise NotImplementedError("Custom amax and scale algorithms are not simulated.")
