"""TRL's own trainers and configs, with the Gaudi mixins on. They take what TRL's classes take."""

from .trainer import GaudiTrainerMixin
from .trainer.post_training.upstream import LOWEST, is_admitted
from .training_args import GaudiArgumentsMixin

_CURE = "Install it with: pip install 'optimum-gaudi[trl]'"

try:
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"optimum_gaudi.trl needs TRL ({error}). {_CURE}", name=error.name) from error
if not is_admitted():
    raise ImportError(f"optimum_gaudi.trl needs TRL {LOWEST} or later, and this is {trl.__version__}. {_CURE}")

__all__ = [
    "GaudiDPOConfig",
    "GaudiDPOTrainer",
    "GaudiGRPOConfig",
    "GaudiGRPOTrainer",
    "GaudiKTOConfig",
    "GaudiKTOTrainer",
    "GaudiRewardConfig",
    "GaudiRewardTrainer",
    "GaudiSFTConfig",
    "GaudiSFTTrainer",
]


class GaudiSFTConfig(GaudiArgumentsMixin, trl.SFTConfig):
    """`trl.SFTConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiSFTTrainer(GaudiTrainerMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` for Intel Gaudi."""


class GaudiDPOConfig(GaudiArgumentsMixin, trl.DPOConfig):
    """`trl.DPOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiDPOTrainer(GaudiTrainerMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` for Intel Gaudi."""


class GaudiKTOConfig(GaudiArgumentsMixin, trl.KTOConfig):
    """`trl.KTOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiKTOTrainer(GaudiTrainerMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` for Intel Gaudi."""


class GaudiRewardConfig(GaudiArgumentsMixin, trl.RewardConfig):
    """`trl.RewardConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiRewardTrainer(GaudiTrainerMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` for Intel Gaudi."""


class GaudiGRPOConfig(GaudiArgumentsMixin, trl.GRPOConfig):
    """`trl.GRPOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiGRPOTrainer(GaudiTrainerMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` for Intel Gaudi."""
