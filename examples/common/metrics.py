"""Load a metric from `evaluate`. A run that cannot get its metric goes on and reports loss.

With no access to the Hub, set METRICS_DIR to a folder of metric scripts, such as `glue.py` or `glue/glue.py`.
"""

import os
from pathlib import Path

import evaluate
import torch.distributed as dist

from .arguments import logger


def load_metric(name: str, *config: str) -> evaluate.EvaluationModule | None:
    """The metric, or None after one warning. All ranks call this together, so not within `main_process_first`."""
    folder = os.environ.get("METRICS_DIR")
    if folder and not Path(folder).is_dir():
        raise SystemExit(f"METRICS_DIR is {folder}, which is not a folder. Correct it or unset it.")
    evaluate.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # one more host to wait for
    try:
        path = find_script(name, Path(folder)) if folder else name
        # In memory, because ranks would otherwise contend for one cache file.
        metric, problem = evaluate.load(path, *config, keep_in_memory=True), None
    except (OSError, ImportError) as error:
        metric, problem = None, " ".join(str(error).split()).rstrip(".")

    # Ranks gather predictions only if they have a metric, so one rank without it would leave the others waiting.
    if problem := first_on_any_rank(problem):
        logger.warning(
            "The metric %s cannot be loaded (%s). The run goes on and reports loss only. "
            "To use a local metric script, put %s.py in a folder and name that folder in METRICS_DIR.",
            *(name, problem, name),
        )
        return None
    return metric


def find_script(name: str, folder: Path) -> str:
    for script in (folder / f"{name}.py", folder / name / f"{name}.py"):
        if script.is_file():
            return str(script)
    raise FileNotFoundError(f"{folder} has no {name}.py")


def first_on_any_rank(problem: str | None) -> str | None:
    if not dist.is_initialized():
        return problem
    problems = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    return next(filter(None, problems), None)
