"""Where two FSDP settings speak of one thing, both take effect, or one line says which does not."""

import dataclasses
import os

import pytest

from optimum_gaudi import GaudiTrainingArguments
from optimum_gaudi.settings.fsdp import FsdpOptions

pytestmark = pytest.mark.host
RESHARD = "reshard_after_forward"


def options(fsdp, config=None, **more):
    args = GaudiTrainingArguments(fsdp=fsdp, fsdp_config=config, **more)
    assert FsdpOptions.read(dataclasses.replace(args)) == FsdpOptions.read(args)
    return FsdpOptions.read(args)


@pytest.mark.parametrize(
    ("fsdp", "config", "hybrid", "reshard"),
    [
        ("hybrid_shard", {RESHARD: True}, True, True),
        ("hybrid_shard", {RESHARD: "false"}, True, False),
        ("hybrid_shard_zero2", {f"fsdp_{RESHARD}": False}, True, False),
        (True, {"sharding_strategy": "HYBRID_SHARD", RESHARD: True}, True, True),
        (True, {RESHARD: False, "fsdp_sharding_strategy": 4}, True, False),
        ("full_shard offload", {RESHARD: True, "sharding_strategy": 1, "offload_params": "true"}, False, True),
        ("shard_grad_op", {RESHARD: False}, False, False),
    ],
)
def test_settings_that_go_together(fsdp, config, hybrid, reshard, caplog):
    found = options(fsdp, config)
    assert (found.hybrid, found.reshard_after_forward) == (hybrid, reshard)
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("fsdp", "config", "loser", "field", "value"),
    [
        ("hybrid_shard", {RESHARD: "full_shard"}, "fsdp='hybrid_shard'", "hybrid", False),
        ("full_shard hybrid_shard", {}, "fsdp='hybrid_shard'", "hybrid", False),
        ("full_shard", {RESHARD: False}, "fsdp='full_shard'", RESHARD, False),
        ("no_shard", {RESHARD: True}, "fsdp='no_shard'", RESHARD, True),
        ("full_shard", {"sharding_strategy": 4}, "sharding_strategy=4", "hybrid", False),
        ("offload", {"cpu_offload": False}, "fsdp='offload'", "cpu_offload", False),
        (True, {"offload_params": True, "cpu_offload": False}, "offload_params=True", "cpu_offload", False),
        (True, {"version": 1, "fsdp_version": 2}, "version=1", "version", 2),
        (
            True,
            {"min_num_params": 9, "transformer_layer_cls_to_wrap": "Block"},
            "transformer_layer_cls_to_wrap",
            "wrap_policy",
            "SIZE_BASED_WRAP",
        ),
        (True, {"min_num_params": 9, "auto_wrap_policy": "NO_WRAP"}, "min_num_params", "wrap_policy", "NO_WRAP"),
    ],
)
def test_the_setting_that_loses_is_named(fsdp, config, loser, field, value, caplog):
    assert getattr(options(fsdp, config), field) == value
    assert f"{loser} has no effect" in caplog.text


def test_an_old_argument_against_its_key(caplog):
    assert options(True, {"fsdp_min_num_params": 5}, fsdp_min_num_params=9).min_num_params == 9
    assert "min_num_params=5 has no effect" in caplog.text


def test_no_shard_names_what_it_leaves_out(caplog):
    assert options("no_shard offload", {"activation_checkpointing": True}) is None
    assert "without fsdp_config's activation_checkpointing, cpu_offload" in caplog.text


def test_the_settings_of_accelerate_launch(caplog):
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}
    os.environ |= {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD", "FSDP_RESHARD_AFTER_FORWARD": "true"}
    os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_MIN_NUM_PARAMS": "100000000"}
    found = options(None)
    assert found.hybrid and found.cpu_offload and "no effect" not in caplog.text
    assert not options(True, {RESHARD: True}).cpu_offload
    assert "settings auto_wrap_policy, offload_params have no effect" in caplog.text
