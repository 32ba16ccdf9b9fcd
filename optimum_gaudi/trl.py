"""TRL's own trainers and configs, with the Gaudi mixins on."""

try:
    from trl import (
        DPOConfig,
        DPOTrainer,
        GRPOConfig,
        GRPOTrainer,
        KTOConfig,
        KTOTrainer,
        RewardConfig,
        RewardTrainer,
        SFTConfig,
        SFTTrainer,
    )
except ImportError as error:
    raise ImportError("optimum_gaudi.trl needs TRL. Install it with: pip install 'optimum-gaudi[trl]'") from error

from .trainer import GaudiTrainerMixin
from .training_args import GaudiArgumentsMixin


class GaudiSFTConfig(GaudiArgumentsMixin, SFTConfig):
    """`trl.SFTConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiSFTTrainer(GaudiTrainerMixin, SFTTrainer):
    """`trl.SFTTrainer` for Intel Gaudi."""


class GaudiDPOConfig(GaudiArgumentsMixin, DPOConfig):
    """`trl.DPOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiDPOTrainer(GaudiTrainerMixin, DPOTrainer):
    """`trl.DPOTrainer` for Intel Gaudi."""


class GaudiKTOConfig(GaudiArgumentsMixin, KTOConfig):
    """`trl.KTOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiKTOTrainer(GaudiTrainerMixin, KTOTrainer):
    """`trl.KTOTrainer` for Intel Gaudi."""


class GaudiRewardConfig(GaudiArgumentsMixin, RewardConfig):
    """`trl.RewardConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiRewardTrainer(GaudiTrainerMixin, RewardTrainer):
    """`trl.RewardTrainer` for Intel Gaudi."""


class GaudiGRPOConfig(GaudiArgumentsMixin, GRPOConfig):
    """`trl.GRPOConfig` with the fields of `GaudiArgumentsMixin`."""


class GaudiGRPOTrainer(GaudiTrainerMixin, GRPOTrainer):
    """`trl.GRPOTrainer` for Intel Gaudi."""
