"""optimum-habana's `gaudi_config.json`."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ..messages import warn_rank_zero
from .files import read_settings

FILE_NAME = "gaudi_config.json"
_SWITCHES = ("use_fused_adam", "use_fused_clip_norm", "use_torch_autocast", "use_dynamic_shapes")
_OP_LISTS = ("autocast_bf16_ops", "autocast_fp32_ops")


class GaudiConfig:
    """The settings of a `gaudi_config.json`. They are optional, and act on an HPU only.

    A switch that is `None` is left to the trainer. Unknown keys are kept in `other_keys` and saved again.

    Args:
        use_fused_adam: Use Intel's FusedAdamW where the weights are whole and in fp32.
        use_fused_clip_norm: Use Intel's FusedClipNorm for such weights.
        use_torch_autocast: Train with bf16 autocast, as `bf16=True` does.
        use_dynamic_shapes: Turn on the Gaudi software's dynamic shapes.
        autocast_bf16_ops, autocast_fp32_ops: Not applied; a message names the environment variables to use.
    """

    use_fused_adam: bool | None
    use_fused_clip_norm: bool | None
    use_torch_autocast: bool | None
    use_dynamic_shapes: bool | None
    autocast_bf16_ops: list[str] | None
    autocast_fp32_ops: list[str] | None

    def __init__(self, /, **settings: object) -> None:
        settings.setdefault("use_torch_autocast", settings.get("use_habana_mixed_precision"))  # its former name
        for key in (*_SWITCHES, *_OP_LISTS):
            value = settings.pop(key, None)
            if value is not None and not isinstance(value, bool if key in _SWITCHES else list):
                cure = "true or false" if key in _SWITCHES else "a list of op names"
                raise ValueError(f"GaudiConfig {key}={value!r} has the wrong type. Use {cure}.")
            setattr(self, key, value)
        self.other_keys = settings

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **hub_options: Any) -> "GaudiConfig":
        """From a file, a folder or the Hub. `hub_options` are such as `cache_dir`, `revision` and `token`."""
        path, name = Path(name_or_path), os.fspath(name_or_path)
        if not path.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix != ".json":
            try:
                path = Path(hf_hub_download(name, FILE_NAME, **hub_options))
            except Exception as error:  # the Hub's client has several families of errors
                if not name.startswith("Habana/"):
                    raise ValueError(
                        f"The Gaudi config '{name}' is no local path, and the Hub did not give it "
                        f"({type(error).__name__}). Check the name, or leave it out: none is required."
                    ) from error
                warn_rank_zero(
                    f"The Gaudi config '{name}' could not be fetched ({type(error).__name__}). Using the defaults."
                )
                return cls()
        return cls(**read_settings(path / FILE_NAME if path.is_dir() else path, "The Gaudi config"))

    def to_dict(self) -> dict[str, object]:
        """Every setting, as it is saved."""
        return self.other_keys | {key: getattr(self, key) for key in (*_SWITCHES, *_OP_LISTS)}

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `gaudi_config.json` into a folder, which is made if need be."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        (Path(save_directory) / FILE_NAME).write_text(json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n")

    def __repr__(self) -> str:
        return f"GaudiConfig({self.to_dict()})"
