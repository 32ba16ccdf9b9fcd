"""The delayed-scaling recipe: what `fp8_config` can set."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from ..settings.files import read_settings, refuse_unknown, require_choice, require_count

E4M3_LIMITS = {"gaudi2": 240.0, "gaudi3": 448.0}
E5M2_LIMIT = 57344.0
FIRST_RELEASE = {"margin": 0, "interval": 1, "amax_history_len": 16}  # the defaults that its pickled arguments mean


@dataclass(frozen=True)
class Recipe:
    margin: int = 3
    interval: int = 16
    fp8_format: str = "HYBRID"
    amax_history_len: int = 1
    amax_compute_algo: str = "max"
    reduce_amax: bool = False
    emulate: str = "gaudi2"
    exclude_modules: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, source: object, defaults: Mapping[str, object] | None = None) -> "Recipe":
        """`defaults` are for the fields that `source` leaves out, in place of this class's."""
        settings = read_settings(source, "fp8_config")
        refuse_unknown(settings, [field.name for field in fields(cls)], "fp8_config")
        excluded = settings.pop("exclude_modules", ())
        excluded = [excluded] if isinstance(excluded, str) else excluded
        if not isinstance(excluded, list | tuple) or not all(isinstance(name, str) for name in excluded):
            raise ValueError(f"fp8_config exclude_modules={excluded!r} is not a list of module names. Pass one.")
        if settings.get("amax_compute_algo") == "most_recent":
            settings.setdefault("amax_history_len", 1)
        elif "amax_history_len" in settings:
            settings.setdefault("amax_compute_algo", "max")
        settings = {**(defaults or {}), **settings}
        return cls(**settings, exclude_modules=tuple(excluded))

    def measures(self, micro_batch: int) -> bool:
        """Micro-batches count from 1. The last ones before each update of the scales are measured."""
        return micro_batch % self.interval >= self.interval - self.amax_history_len

    def __post_init__(self) -> None:
        require_count(self.margin, "fp8_config margin", 0)
        require_count(self.interval, "fp8_config interval", 1)
        require_count(self.amax_history_len, "fp8_config amax_history_len", 1)
        require_choice(self.fp8_format, "fp8_config fp8_format", ("HYBRID", "E5M2"))
        require_choice(self.amax_compute_algo, "fp8_config amax_compute_algo", ("max", "most_recent"))
        require_choice(self.emulate, "fp8_config emulate", E4M3_LIMITS)
        if self.amax_compute_algo == "most_recent" and self.amax_history_len > 1:
            raise ValueError(
                f"fp8_config amax_history_len={self.amax_history_len} does not go with 'most_recent': Intel's engine "
                "would read a stale entry. Use amax_compute_algo='max', or a history of 1."
            )
        if self.reduce_amax:
            raise ValueError(
                f"fp8_config reduce_amax={self.reduce_amax!r} is not supported: no FP8 tensor crosses ranks, so each "
                "rank keeps its own scales. Remove the setting."
            )
