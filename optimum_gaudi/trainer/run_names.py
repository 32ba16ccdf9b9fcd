"""Recognizes a call of `train` after its job has started again.

Counting the calls would not do: a script that trains several times may leave out the runs that it finds finished.
"""

import os
import re
from collections import Counter
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, cast

import xxhash
from torch.utils.data import Subset
from transformers.trainer_utils import has_length

from .. import job

if TYPE_CHECKING:
    from collections.abc import Sequence

    from .mixin import GaudiTrainerMixin

_MAY_DIFFER = ("run_name", "logging_dir", "resume_from_checkpoint", "local_rank", "hub_token")
_SAMPLES = 16
_begun = Counter[str]()  # how often this process has begun a run of each description


def name_run(trainer: "GaudiTrainerMixin") -> str | None:
    """None outside a `gaudi-spawn` job."""
    if (identity := job.job_id()) is None:
        return None
    args, model = trainer.args, trainer.model
    values = {field.name: getattr(args, field.name, None) for field in fields(args) if field.name not in _MAY_DIFFER}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | str | Enum)}
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    kinds = type(trainer).__name__, getattr(model, "name_or_path", None)
    description = repr((Path(args.output_dir).resolve(), plain, kinds, trained, _sample(trainer.train_dataset)))
    description = re.sub(r" at 0x\w+", "", description)  # as in an image's repr
    if _begun:
        job.report(past_first_run=True)
    _begun[description] += 1
    return f"{identity}-{xxhash.xxh3_64_hexdigest(description.encode(errors='replace'))}-{_begun[description]}"


def is_same_run(name: str | None, ours: str | None) -> bool:
    """A job that has had one run only cannot mistake it, even if that draws its seed or its split anew each time."""
    if name is None or ours is None or not job.restarts():
        return False
    only_run = job.PAST_FIRST_RUN_VARIABLE not in os.environ and _begun.total() == 1
    return name.partition("-")[0] == ours.partition("-")[0] if only_run else name == ours


def _sample(data: object) -> object:
    """Its length, and some examples if reading them runs no code of the script's."""
    length = len(cast("Sequence[object]", data)) if has_length(data) else 0
    if isinstance(data, Subset):
        data = data.indices
    elif type(data).__module__ == "datasets.arrow_dataset":
        data = data.with_format("arrow")  # type: ignore[attr-defined]
    elif not isinstance(data, list | tuple):
        return length
    rows = cast("Sequence[object]", data)
    return length, [repr(rows[index]) for index in range(0, length, max(length // _SAMPLES, 1))]
