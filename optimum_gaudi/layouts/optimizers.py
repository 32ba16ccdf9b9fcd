"""Which optimizers give the right update on pieces of a weight."""

import re

from torch.optim import Optimizer

_NEED_WHOLE_MATRICES = re.compile("adafactor|apollo|galore|lamb$|lars$|lomo|muon|shampoo|soap", re.IGNORECASE)


def require_elementwise(optimizer: Optimizer, layout_name: str) -> None:
    """`layout_name` is "FSDP1", "FSDP2", "ZeRO-1", "ZeRO-2" or "ZeRO-3"."""
    kind = type(getattr(optimizer, "optimizer", optimizer))
    if _NEED_WHOLE_MATRICES.search(f"{kind.__module__}.{kind.__name__}"):
        argument = "fsdp" if layout_name.startswith("FSDP") else "deepspeed"
        raise ValueError(
            f"{kind.__name__} does not go with {argument}: it works on whole matrices, and each rank holds a piece. "
            f"Use an element-wise optimizer such as adamw_torch, or train without {argument}."
        )
