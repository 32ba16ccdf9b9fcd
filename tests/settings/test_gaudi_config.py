import json
import pickle

import pytest
import torch

import optimum_gaudi
from optimum_gaudi import GaudiConfig, GaudiTrainer
from optimum_gaudi.settings import gaudi_config

from ..support.models import collate, examples

OLD_FILE = {
    "use_fused_adam": True,
    "use_habana_mixed_precision": False,
    "hmp_bf16_ops": ["mm"],
    "optimum_version": "1.8",
}


@pytest.fixture
def offline(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("offline")

    monkeypatch.setattr(gaudi_config, "hf_hub_download", unreachable)


@pytest.mark.parametrize("source", ["object", "file", "folder", "name", "nothing"])
def test_every_source_trains_and_is_saved_with_the_model(job, tmp_path, offline, caplog, source):
    (tmp_path / "gaudi_config.json").write_text(json.dumps(OLD_FILE))
    names = {"file": str(tmp_path / "gaudi_config.json"), "folder": str(tmp_path), "name": "Habana/gpt2"}
    run = job(max_steps=1, gaudi_config_name=names.get(source))
    given = GaudiConfig(**OLD_FILE) if source == "object" else None
    trainer = GaudiTrainer(run.model(), given, run.arguments(), collate, examples("causal"))
    assert trainer.train().global_step == 1
    trainer.save_model(tmp_path / "saved")
    assert ("could not be fetched" in caplog.text) == (source == "name")
    if source == "nothing":
        assert not (tmp_path / "saved/gaudi_config.json").exists()
    else:
        expected = {"use_fused_adam": None} if source == "name" else OLD_FILE
        assert GaudiConfig.from_pretrained(tmp_path / "saved").to_dict().items() >= expected.items()


def test_a_hub_name_that_can_be_reached(tmp_path, monkeypatch):
    GaudiConfig(use_fused_clip_norm=True).save_pretrained(tmp_path)
    monkeypatch.setattr(gaudi_config, "hf_hub_download", lambda name, file, revision: tmp_path / file)
    assert GaudiConfig.from_pretrained("Habana/t5", revision="main").use_fused_clip_norm is True


@pytest.mark.parametrize("path", ["configs/gaudi_confg.json", "configs/gaudi", "./nowhere", "Habana/gpt2.json"])
def test_a_mistyped_path_is_an_error(offline, path):
    with pytest.raises(ValueError, match=path.removeprefix("./")):
        GaudiConfig.from_pretrained(path)


@pytest.mark.parametrize("option", ["gaudi_config_name", "fp8_config", "fsdp_config", "deepspeed"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}" + " " * 2**20, "over 1 MiB"),
        ("[" * 10**5, "nested"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested"),
        ("{,}", "line 1"),
    ],
    ids=["large", "endless", "deep", "broken"],
)
def test_absurd_files_are_refused(job, tmp_path, option, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        job(fsdp=option == "fsdp_config", **{option: str(tmp_path / "config.json")}).trainer()


def test_a_config_that_the_first_release_pickled_opens():
    assert pickle.loads(b"coptimum_gaudi.compat.gaudi_config\nGaudiConfig\n.") is GaudiConfig


@pytest.mark.hpu
def test_a_config_goes_with_an_optimizer_that_stock_does_not_know(job, caplog):
    args = job().arguments()
    args.optim = "my_sgd"  # for a subclass's own create_optimizer
    job().trainer(args=args, gaudi_config=GaudiConfig(use_fused_adam=True))
    assert "optim=my_sgd was asked for" in caplog.text


def test_the_old_name_of_the_tokenizer_and_set_seed(job):
    trainer = job().trainer(tokenizer=(marker := object()))
    assert trainer.tokenizer is trainer.processing_class is marker
    draws = []
    for _ in range(2):
        optimum_gaudi.utils.set_seed(3)
        draws.append(torch.rand(2, device=trainer.args.device).tolist())
    assert draws[0] == draws[1]


@pytest.mark.simulator
@pytest.mark.parametrize("on", [True, False])
def test_the_switches_take_effect(job, caplog, on):
    import hpusim

    switches = ("use_fused_adam", "use_fused_clip_norm", "use_torch_autocast", "use_dynamic_shapes")
    config = GaudiConfig(**dict.fromkeys(switches, on), autocast_bf16_ops=["mm"] * on)
    trainer = job(max_steps=1, optim="adamw_torch" if on else "adamw_torch_fused").trainer(gaudi_config=config)
    with hpusim.record() as events:
        trainer.train()
    used = {event.op for event in events}
    effects = ["FusedAdamW.step" in used, "FusedClipNorm.clip_norm" in used, trainer.accelerator.native_amp]
    assert [*effects, torch.hpu.get_dynamic_shape_status(), "OPS_LIST" in caplog.text] == [on] * 5
    torch.hpu.disable_dynamic_shape()
