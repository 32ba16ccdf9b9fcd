"""Stored results of example runs: one file per device, one entry per run."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "baselines"
SLOWEST_SHARE = 0.7  # the runs are short, so their rates scatter


def record(path, name, result):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | {name: result}, indent=2, sort_keys=True) + "\n")


def rebase_command(path):
    return f"pytest -m slow tests/regression --device {path.stem} --rebase"


def load_or_skip(path, name, flags):
    baseline = json.loads(path.read_text()).get(name) if path.exists() else None
    if baseline is None:
        pytest.skip(f"{path.stem} has no baseline for {name}. Record one: {rebase_command(path)}")
    assert baseline["flags"] == flags, f"The baseline of {name} has other flags. Record it anew: {rebase_command(path)}"
    return baseline


def compare(result, baseline, loss_tolerance):
    for key in ("step_losses", "eval_loss"):
        assert result[key] == pytest.approx(baseline[key], rel=loss_tolerance), f"{key} left the baseline"
    # A rate means something only on a card, and only on the kind that recorded it.
    if result["card"] is not None and result["card"] == baseline["card"]:
        rate, recorded = result["tokens_per_second"], baseline["tokens_per_second"]
        assert rate >= SLOWEST_SHARE * recorded, f"throughput fell from {recorded} to {rate} tokens/s"
