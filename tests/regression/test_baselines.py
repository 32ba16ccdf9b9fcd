import pytest

from . import baselines

pytestmark = pytest.mark.host

RESULT = {"flags": "--fp8", "step_losses": [3.0, 2.0], "eval_loss": 2.5, "tokens_per_second": 100, "card": "GAUDI2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_losses": [3.0, 2.1]}, "step_losses"),
        ({"eval_loss": float("nan")}, "eval_loss"),
        ({"tokens_per_second": 60}, "throughput fell from 100 to 60"),
    ],
)
def test_a_regression_fails(change, message):
    with pytest.raises(AssertionError, match=message):
        baselines.compare(RESULT | change, RESULT, 0.01)


@pytest.mark.parametrize(("card", "recorded_on"), [(None, None), ("GAUDI2", "GAUDI3")])
def test_off_the_recorded_card_only_losses_count(card, recorded_on):
    slow, baseline = RESULT | {"tokens_per_second": 1, "card": card}, RESULT | {"card": recorded_on}
    baselines.compare(slow, baseline, 0.01)
    with pytest.raises(AssertionError, match="eval_loss"):
        baselines.compare(slow | {"eval_loss": 2.6}, baseline, 0.01)


def test_a_run_skips_with_the_command_until_it_is_recorded(tmp_path):
    path = tmp_path / "hpu.json"
    for name in ("first", "second"):
        with pytest.raises(pytest.skip.Exception, match="--device hpu --rebase"):
            baselines.load_or_skip(path, name, "--fp8")
        baselines.record(path, name, RESULT)
    assert baselines.load_or_skip(path, "first", "--fp8") == RESULT
    with pytest.raises(AssertionError, match="other flags"):
        baselines.load_or_skip(path, "first", "--bf16")
