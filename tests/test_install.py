"""The package as a user gets it: installed outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.host
ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys
import optimum_gaudi as gaudi
from transformers import AutoModelForCausalLM

args = gaudi.GaudiTrainingArguments("out", fp8=True, fsdp=True, max_steps=3, learning_rate=1e-2, logging_steps=1)
model = gaudi.from_pretrained(AutoModelForCausalLM, sys.argv[1])
trainer = gaudi.GaudiTrainer(model, args, train_dataset=[{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 48)
trainer.train()
first, *_, last, _ = trainer.state.log_history
print(gaudi.__file__ + (" learned" if last["loss"] < first["loss"] else " stalled"))  # ranks interleave their writes
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("version", ["2.9.0a0+git1234567", "2.9.0+hpu", "2.11.0", "2.13.0a0", "3.0.0"])
def test_the_vendors_torch_is_never_replaced(version):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert next(item for item in listed if item.name == "torch").specifier.contains(version, prereleases=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_two_ranks_with_fp8_and_fsdp_from_an_install(job, tmp_path, source):
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert not (site / "tests").exists()
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = run(site / "bin/gaudi-spawn", "--world_size", 2, "train.py", job().folder, cwd=tmp_path, env=environment)
    assert done.stdout.count(f"{site}/optimum_gaudi/__init__.py learned") == 2
    assert "FSDP2 over 2 ranks" in done.stderr
    assert "14 layers converted" in done.stderr


def _brought_by(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for item in map(Requirement, extras[extra]):
        yield item.name
        for inner in item.extras if item.name == "optimum-gaudi" else ():
            yield from _brought_by(inner)


@pytest.mark.parametrize("gaudi", ["", "yes"])
def test_setup_on_gaudi_needs_no_ensurepip_and_brings_no_deepspeed(tmp_path, gaudi):
    targets = ("setup", "test-slow", "test-lowest", "test-xla", "bench")
    plan = run("make", "--dry-run", "--always-make", *targets, f"GAUDI={gaudi}", f"VENV={tmp_path}", cwd=ROOT).stdout
    assert ("--without-pip" in plan) == bool(gaudi) and "bin/pip" not in plan
    brought = set(_brought_by(re.search(r'--editable "\.\[(.+)\]"', plan)[1]))
    assert {"pytest", "peft"} < brought and ("deepspeed" in brought) != bool(gaudi)


UNDER_TCMALLOC = """
import ctypes, psutil, torch
from optimum_gaudi.loading.host_memory import releasing_freed_memory
before = psutil.Process().memory_info().rss
with releasing_freed_memory():
    blocks = [torch.ones(1 << 20) for _ in range(50)]
    del blocks
print(hasattr(ctypes.CDLL(None), "tc_malloc"), (psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.slow
def test_freed_memory_is_released_under_the_allocator_of_intels_image():
    environment = os.environ | {"LD_PRELOAD": "libtcmalloc_minimal.so.4"}
    loaded, kept_mib = run(sys.executable, "-c", UNDER_TCMALLOC, cwd=ROOT, env=environment).stdout.split()
    if loaded != "True":
        pytest.skip("tcmalloc is not installed (Debian: libtcmalloc-minimal4)")
    assert int(kept_mib) < 20  # of 200
