"""A varied few of the architectures that `make sweep` checks."""

import pytest
import torch
import transformers
from packaging.version import Version

from ..support.marks import slow
from . import checks
from .page import render
from .run import two_rank_results

pytestmark = pytest.mark.host

MIXES, DIFFERS, REFUSES = "mix neighbouring positions", "does not give the padded", "does not take a packed row"
REBUILDS = "replaces its layers"
INDEXER = REFUSES if Version(transformers.__version__) >= Version("5.26") else "on"
# The model type, changes to its config, and a part of the verdicts on skip_padding and chunked_loss.
CASES = {
    "soft-capping and sliding window": ("gemma2", {"final_logit_softcapping": 2.0}, "on", "on"),
    "logit scale": ("cohere", {}, "on", "on"),
    "experts": ("qwen3_moe", {}, "on", "on"),
    "auxiliary loss": ("mixtral", {"output_router_logits": True}, "auxiliary loss", "on"),
    "state space": ("mamba", {}, MIXES, "on"),
    "hybrid": ("lfm2", {}, MIXES, "on"),
    "alibi": ("bloom", {}, REFUSES, "on"),
    "positions from the mask": ("opt", {}, "on", "on"),
    "learned positions": ("gpt2", {}, "on", "on"),
    "own loss and frozen positions": ("pegasus", {}, DIFFERS, "does not pass its logits"),
    "best keys only": ("deepseek_v32", {}, INDEXER, "on"),
    "sparse for long batches": ("big_bird", {}, REBUILDS, REBUILDS),
}
# Each of these takes a path through the probes that no other quick test takes.
QUICK = [
    "soft-capping and sliding window",
    "logit scale",
    "state space",
    "alibi",
    "own loss and frozen positions",
    "sparse for long batches",
]
OTHERS = [case for case in CASES if case not in QUICK]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The folder and the results of a case."""
    done = {}

    def check(case):
        if case not in done:
            folder = tmp_path_factory.mktemp("tiny")
            done[case] = str(folder), checks.in_one_process(CASES[case][0], folder, **CASES[case][1])
        return done[case]

    return check


@pytest.mark.parametrize("case", [*QUICK, *map(slow, OTHERS)])
def test_the_shortcuts_that_it_gets_change_nothing(checked, case):
    result = checked(case)[1]
    assert "skipped" not in result
    assert checks.faults(result) == {}
    for name, expected in zip(("skip_padding", "chunked_loss"), CASES[case][2:], strict=True):
        verdict = result["defaults"]["verdicts"][name]
        assert verdict == "on" if expected == "on" else expected in verdict
    packed = [rows < len(checks.BATCHES[0][0]) for rows, _ in result["defaults"]["shapes"]]
    assert packed[:2] == [CASES[case][2] == "on"] * 2
    assert result["fp8"]["share"] > 0


@pytest.mark.parametrize("cases", [QUICK[:1], slow([*QUICK[1:], *OTHERS])], ids=["one", "the others"])
def test_fsdp_gives_stocks_loss(checked, cases):
    jobs = {folder: result["on_two_ranks"] for folder, result in map(checked, cases)}
    assert two_rank_results("fsdp", jobs) == [{"fault": None, "units": 2}] * len(cases)


CUTS = {
    "soft-capping and sliding window": "on",
    "auxiliary loss": "on",
    "positions from the mask": "on",
    "state space": "recurrent or convolutional",
    "hybrid": "recurrent or convolutional",
    "alibi": "an attention of its own",
    "own loss and frozen positions": "its own way",
    "best keys only": "its own way",
}


@pytest.mark.slow
def test_rows_are_cut_with_stocks_result_or_the_model_is_refused(checked):
    results = two_rank_results("context", {checked(case)[0]: None for case in CUTS})
    for expected, result in zip(CUTS.values(), results, strict=True):
        verdict = result["verdicts"]["context_parallel_size"]
        assert result["fault"] is None and (verdict == "on" if expected == "on" else expected in verdict)


def test_a_difference_is_found_and_shown(checked):
    stock = [(1.0, {"large": torch.ones(3), "small": torch.full((3,), 0.01)})] * len(checks.BATCHES)
    fault = checks.difference([*stock[:-1], (1.0, stock[0][1] | {"small": torch.full((3,), 0.0101)})], stock)
    assert "gradient of small differs on the left-padded batch" in fault
    page = render({"gemma2": checked(QUICK[0])[1] | {"defaults": {"fault": fault}, "context": {}}})
    assert "| gemma2 | **fails** (1) |" in page
    assert "| Same loss and gradients as stock | 0 |" in page
