"""Checks every causal-LM architecture in transformers against stock Trainer, and writes docs/architectures.md."""

import argparse
import gc
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":  # before torch is imported, and not for the tests that import this file
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..support.ranks import RanksFailed, on_ranks
from .checks import ON_TWO_RANKS, faults, in_one_process, on_each_rank, quieten
from .page import render

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "out" / "sweep"
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_PER_LAUNCH = 25


def _load(model_type):
    path = CACHE / f"{model_type}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _store(model_type, result):
    (CACHE / f"{model_type}.json").write_text(json.dumps(result))
    stage = "two ranks" if "fsdp" in result else "one process"
    print(f"{model_type}, {stage}: {result.get('skipped') or faults(result) or 'ok'}", flush=True)


def _is_complete(result, checks=ON_TWO_RANKS):
    return "skipped" in result or all(check in result for check in checks)


def two_rank_results(check, jobs):
    """The results of the first jobs, up to and including one that brings the ranks down."""
    with tempfile.NamedTemporaryFile("r") as progress:
        failure = []
        try:
            on_ranks(2, on_each_rank, check, jobs, progress.name, deadline=60 + 6 * len(jobs))
        except (RanksFailed, TimeoutError) as error:
            print(error, file=sys.stderr)
            failure = [{"fault": str(error).strip().splitlines()[-1][:140]}]
        return [*map(json.loads, progress), *failure][: len(jobs)]


def sweep(types):
    for model_type in types:
        if not _load(model_type):
            shutil.rmtree(CACHE / model_type, ignore_errors=True)
            _store(model_type, in_one_process(model_type, CACHE / model_type))
            gc.collect()
            gc.freeze()  # each trainer collects garbage, which would walk all that the imports made
    for check in ON_TWO_RANKS:
        while waiting := [name for name in types if not _is_complete(_load(name), [check])][:_PER_LAUNCH]:
            jobs = {str(CACHE / name): _load(name)["on_two_ranks"] for name in waiting}
            for name, result in zip(waiting, two_rank_results(check, jobs), strict=False):
                _store(name, _load(name) | {check: result})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="check only these, and take the others from out/sweep")
    parser.add_argument("--resume", action="store_true", help="keep the results in out/sweep, and add what is missing")
    options = parser.parse_args()
    if unknown := sorted(set(options.types) - set(TYPES)):
        parser.error(f"transformers has no causal LM of type {', '.join(unknown)}. Use a config's model_type.")
    types = options.types or TYPES
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in () if options.resume else types:
        (CACHE / f"{name}.json").unlink(missing_ok=True)
    quieten()
    sweep(types)

    results = {name: _load(name) for name in TYPES}
    if missing := [name for name in TYPES if not _is_complete(results[name])]:
        print(f"The page is not written: {len(missing)} types have no result yet. Run again with --resume.")
    else:
        (ROOT / "docs" / "architectures.md").write_text(render(results))
    failed = [name for name in TYPES if faults(results[name])]
    return f"These differ from stock or fail: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
