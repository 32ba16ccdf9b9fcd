"""The checkpoint folders of a run: which there are, how one takes its name, and which of them to resume."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import ranks
from ..messages import warn_rank_zero
from .damage import NewerFormatError, find_damage, verify
from .manifest import MANIFEST, STATE, files_in, read_manifest

STAGING = "_incomplete"  # stock's uploads leave out names that start with an underscore
# In a staging folder: the old checkpoints that go once the new one is on disk, and those that are being deleted.
RETIRED, TRASH = "retired", "trash"
# What we or stock write, and a resume could mistake for part of a newer checkpoint in the same folder.
TRAINERS_FILE = re.compile(
    r"""(model(-\d+-of-\d+)?|adapter_model|extra_weights|optimizer_settings|(fp8|run)_state_\d+)\.safetensors
    |model\.safetensors\.index\.json|(adapter_config|trainer_state|gaudi_checkpoint)\.json|latest
    |(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|(optimizer_shards|global_step\d+)/.*""",
    re.VERBOSE,
)


def checkpoints_in(run_dir: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in run_dir.glob("checkpoint-*"))
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def publish(staged: Path, final: Path) -> None:
    """One rename, unless the folder exists. Then files move in one by one, and a second call finishes the first."""
    if not final.exists():
        staged.rename(final)
        return
    names, found = read_manifest(staged)["files"], files_in(final)
    earlier = read_manifest(final).get("files") or (found if STATE in found else ())
    for name in found.keys() & set(earlier) - names.keys():
        if TRAINERS_FILE.fullmatch(name):
            found[name].unlink()
    if (staged / STATE).exists():  # without this file, the folder passes for no checkpoint
        (final / STATE).unlink(missing_ok=True)
    for name in [*sorted(names, key=STATE.__eq__), MANIFEST]:
        if (staged / name).exists():
            (final / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(final / name)


def recover(run_dir: Path) -> None:
    """After a job that ended in mid-save: publish what was whole, bring back what was set aside, and drop the rest."""
    for manifest in sorted((run_dir / STAGING).glob(f"**/checkpoint-*/{MANIFEST}")):
        if manifest.parents[1].name not in (RETIRED, TRASH) and read_manifest(manifest.parent):
            publish(manifest.parent, run_dir / manifest.parent.name)
    for retired in sorted((run_dir / STAGING).glob(f"*/{RETIRED}/checkpoint-*")):
        with suppress(OSError):  # the name has been taken since
            retired.rename(run_dir / retired.name)
    shutil.rmtree(run_dir / STAGING, ignore_errors=True)


def surplus(folders: list[Path], limit: int | None, kept: set[str]) -> list[Path]:
    """Those to remove so that `limit` stay, and all that are named in `kept`. Damaged ones first, then the oldest."""
    if not limit or limit < 0:
        return []
    folders = [folder for folder in folders if folder.is_dir() and not _is_someone_elses(folder)]
    others = [folder for folder in folders if folder.name not in kept]
    others.sort(key=lambda folder: (_keep_priority(folder), folder.stat().st_mtime))
    return others[: max(len(folders) - limit, 0)]


def _is_someone_elses(folder: Path) -> bool:
    """As when a callback keeps its results under the name of a step that was not saved."""
    names = files_in(folder)
    return bool(names) and not any(map(TRAINERS_FILE.fullmatch, names))


def _keep_priority(folder: Path) -> int:
    """0 for a damaged checkpoint, 1 for a whole one, and 2 for one that only a later release can judge."""
    try:
        return int(find_damage(folder) is None)
    except NewerFormatError:
        return 2


def require_whole(folder: str | os.PathLike[str]) -> Path:
    if damage := verify(Path(folder)):
        raise ValueError(
            f"{folder} cannot be resumed: {damage}. Name another checkpoint, or pass resume_from_checkpoint=True to "
            f"take the newest whole one. If you changed that file on purpose, delete {MANIFEST} from the folder."
        )
    return Path(folder)


def newest_whole(run_dir: Path, is_wanted: Callable[[str | None], bool] = lambda run: True) -> Path | None:
    """Of the checkpoints whose run is wanted. All ranks get the same answer."""
    own = [step for step, path in checkpoints_in(run_dir).items() if is_wanted(read_manifest(path).get("run"))]
    steps = {step for theirs in ranks.all_gather_json("listing checkpoints", own) for step in theirs}
    for step in sorted(steps, reverse=True):
        folder = run_dir / f"checkpoint-{step}"
        if (damage := verify(folder)) is None:
            return folder
        warn_rank_zero(f"Passing over {folder}: {damage}.")
    return None
