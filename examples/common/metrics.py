"""Load a metric from `evaluate`. A run that cannot get its metric goes on and reports loss.

With no access to the Hub, set METRICS_DIR to a folder of metric scripts, such as `glue.py` or `glue/glue.py`.
"""

import os
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING

import torch.distributed as dist

from .arguments import logger

if TYPE_CHECKING:
    from evaluate import EvaluationModule

PATIENCE_SECONDS = 20


def load_metric(name: str, *config: str) -> "EvaluationModule | None":
    """The metric, or None after one warning. All ranks call this together, so not within `main_process_first`."""
    folder = os.environ.get("METRICS_DIR")
    if folder and not Path(folder).is_dir():
        raise NotADirectoryError(f"METRICS_DIR is {folder}, which is not a folder. Correct it or unset it.")
    try:
        metric, problem = load_in_time(find_script(name, Path(folder)) if folder else name, *config), None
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


def load_in_time(path: str, *config: str) -> "EvaluationModule":
    """Behind a firewall that drops packets, `evaluate.load` would wait for five minutes."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # one more host to wait for
    import evaluate

    outcomes: SimpleQueue = SimpleQueue()

    def load() -> None:
        try:
            # In memory, because ranks would otherwise contend for one cache file.
            outcomes.put(evaluate.load(path, *config, keep_in_memory=True))
        except Exception as error:
            outcomes.put(error)

    Thread(target=load, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=None if Path(path).is_file() else PATIENCE_SECONDS)
    except Empty:
        raise TimeoutError(f"the Hub gave no answer in {PATIENCE_SECONDS} s") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def first_on_any_rank(problem: str | None) -> str | None:
    if not dist.is_initialized():
        return problem
    problems = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    return next(filter(None, problems), None)
