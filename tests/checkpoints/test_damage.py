"""Damage is found, and what a person or a callback changes on purpose is not taken for it."""

import dataclasses
import json
import os
import random
import shutil

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from optimum_gaudi import GaudiTrainer
from optimum_gaudi.checkpoints import damage
from optimum_gaudi.checkpoints.trees import load_tree, save_tree
from optimum_gaudi.fp8.recipe import Recipe

from ..support.marks import slow
from ..support.ranks import RanksFailed
from ..support.runs import leaving_no_state, train
from .support import At, assert_same_weights, trained, zero_a_block


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    with leaving_no_state():
        run = job(fp8=True, max_steps=5).saving(tmp_path_factory.mktemp("unbroken"))
        return run, trained(run)


@pytest.fixture
def saved(unbroken, tmp_path):
    """A run whose newest checkpoint is that of step 4."""
    shutil.copytree(unbroken[0].args["output_dir"], tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-5"))
    return unbroken[0].but(output_dir=str(tmp_path / "out")), tmp_path / "out/checkpoint-4"


def test_the_manifest_has_each_files_xxh128(saved):
    manifest = json.loads((saved[1] / "gaudi_checkpoint.json").read_text())
    files = [path for path in saved[1].iterdir() if path.name != "gaudi_checkpoint.json"]
    assert manifest["checksums"] == {path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files}
    assert manifest["format"] == 1


def test_any_flipped_bit_of_a_tensor_file_is_found(saved):
    rng, files = (
        random.Random(0),
        [p for p in sorted(saved[1].iterdir()) if p.suffix in (".safetensors", ".pt", ".pth")],
    )
    assert len(files) == 6
    for path in files * 10:
        whole = path.read_bytes()
        (changed := bytearray(whole))[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        assert damage.verify(saved[1]) == f"{path.name} does not match its checksum"
        path.write_bytes(whole)
    assert damage.verify(saved[1]) is None


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("optimizer.pt", zero_a_block),
        slow("model.safetensors", zero_a_block),
        slow("config.json", zero_a_block),
        slow("gaudi_checkpoint.json", zero_a_block),
        ("trainer_state.json", replace("global_step", "global_stdp")),
    ],
)
def test_the_checkpoint_before_a_damaged_one_is_resumed(unbroken, saved, caplog, name, change):
    change(saved[1] / name)
    assert_same_weights(trained(saved[0], True), unbroken[1])
    assert f"Passing over {saved[1]}: {name}" in caplog.text


def test_edited_text_and_removed_extras_are_accepted_with_one_line(unbroken, saved, caplog):
    replace('"llama"', '"llama", "note": "mine"')(saved[1] / "config.json")
    replace("  ", " ")(saved[1] / "trainer_state.json")
    for name in ("training_args.bin", "generation_config.json"):
        os.remove(saved[1] / name)
    assert_same_weights(trained(saved[0], True), unbroken[1])
    (line,) = [line for line in caplog.messages if "were edited" in line]
    assert line.endswith("config.json, generation_config.json, trainer_state.json, training_args.bin.")
    assert f"Resuming from {saved[1]}" in caplog.text


@pytest.mark.slow
def test_an_edited_checkpoint_is_not_the_first_to_go(saved):
    replace('"llama"', '"llama", "note": "mine"')(saved[1] / "config.json")
    trained(saved[0].but(save_total_limit=2), True)
    assert sorted(os.listdir(saved[1].parent)) == ["checkpoint-4", "checkpoint-5"]


def test_weights_that_on_save_saves_anew_are_accepted(job, tmp_path):
    def double(folder, **_):
        path = folder / "model.safetensors"
        save_file({key: 2 * value for key, value in load_file(path).items()}, path, {"format": "pt"})

    run = job(max_steps=2).saving(tmp_path)
    first = trained(run, callbacks=[At("on_save", double)])
    assert torch.equal(trained(run, True).model.lm_head.weight, 2 * first.model.lm_head.weight)


@pytest.mark.slow
def test_a_file_of_the_scripts_own_that_on_save_rewrites_is_accepted(job, tmp_path):
    class Own(GaudiTrainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            assert self.optimizer.state_dict()["state"]
            torch.save(torch.zeros(3), f"{output_dir}/average.pt")

    again = At("on_save", lambda folder, **_: torch.save(torch.ones(300), folder / "average.pt"))
    trained(job(max_steps=2).saving(tmp_path), trainer_class=Own, callbacks=[again])
    assert damage.verify(tmp_path / "checkpoint-2") is None


def test_a_damaged_best_model_is_not_loaded(job, tmp_path):
    run = job(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, greater_is_better=True).saving(tmp_path)
    rot = At("on_step_end", lambda *_, **__: zero_a_block(tmp_path / "checkpoint-2/model.safetensors"), 3)
    with pytest.raises(ValueError, match=r"best model, .*checkpoint-2, cannot be loaded: model\.safetensors"):
        trained(run, callbacks=[rot])
    assert damage.verify(tmp_path / "checkpoint-4") is None


def _files_read(job):
    read, checksum = [], damage.checksum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(damage, "checksum", lambda path: read.append(str(path)) or checksum(path))
        return train(job, resume=True), read


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pattern"), [("fsdp2", "rank-00001*"), ("zero3", "*rank_1*optim_states.pt")])
def test_ranks_share_the_checking_and_agree_on_the_outcome(job, on_layout, tmp_path, name, pattern):
    run = job().saving(tmp_path)
    expected = on_layout(name, train, run)
    (path,) = (tmp_path / "checkpoint-4").rglob(pattern)
    zero_a_block(path)
    results, read = zip(*on_layout(name, _files_read, run), strict=True)
    assert list(results) == expected
    shares = [{path for path in paths if "checkpoint-2" in path} for paths in read]
    files = {
        str(path) for path in (tmp_path / "checkpoint-2").rglob("*") if path.is_file() and "gaudi" not in path.name
    }
    assert all(shares) and shares[0] ^ shares[1] == files


def _with_second_adapter(job, resume):
    args, model = job.arguments(), job.model()
    model.add_adapter("second", dataclasses.replace(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    return train(job, args=args, model=model, resume=resume)


@pytest.mark.slow
def test_an_adapter_that_the_checkpoint_lacks_does_not_get_anothers_weights(job, on_layout, tmp_path):
    run = job(lora=True).saving(tmp_path)
    on_layout("fsdp2", train, run)
    with pytest.raises(RanksFailed, match=r"needs '\S+lora_A\.second\.weight'.*has no such tensor"):
        on_layout("fsdp2", _with_second_adapter, run, str(tmp_path / "checkpoint-2"))


def test_fp8_scales_outlast_a_new_field_of_the_recipe(unbroken, saved, caplog):
    older = load_tree(saved[1] / "fp8_state_0.safetensors")
    del older["setup"][dataclasses.fields(Recipe)[0].name]
    save_tree(older, saved[1] / "fp8_state_0.safetensors")
    os.remove(saved[1] / "gaudi_checkpoint.json")
    assert_same_weights(trained(saved[0], True), unbroken[1])
    assert "measured again" not in caplog.text
