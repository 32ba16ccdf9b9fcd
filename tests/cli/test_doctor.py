import getpass
import json
import os
import platform
import subprocess
import sys

import pytest

from optimum_gaudi.cli import doctor
from optimum_gaudi.doctor.report import as_text
from optimum_gaudi.doctor.runner import Findings
from optimum_gaudi.doctor.trials import TRIALS

GRAPHS = {"hpu_graphs_inference", "hpu_graphs_training"}
EAGER_ONLY = {"torch_compile", "fsdp1", "fsdp2", "te_fsdp1", "te_fsdp2"}

# Planted in the trials' process: kernels that are slightly wrong, one that is missing and one that kills the process.
SABOTAGE = """
import os, sys
if "optimum_gaudi.doctor.runner" in sys.orig_argv:
    import torch
    from habana_frameworks.torch.hpex import kernels, normalization, optimizers

    sdpa, rms_norm = kernels.FusedSDPA.apply, normalization.FusedRMSNorm.apply
    kernels.FusedSDPA.apply = lambda q, k, v, mask, *rest: sdpa(q, k, v, None, *rest)
    normalization.FusedRMSNorm.apply = lambda values, weight, eps: rms_norm(values, weight, eps) * 1.02
    optimizers.FusedAdamW.step = lambda self: os.kill(os.getpid(), 9)
    del normalization.FusedClipNorm
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Puts a module first on the import path of child processes."""

    def plant(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return plant


@pytest.fixture
def run(capsys):
    def run(*flags):
        code = doctor.main(["--json", *flags])
        return code, json.loads(capsys.readouterr().out)

    return run


def with_status(report, status):
    return {name: trial["reason"] for name, trial in report["trials"].items() if trial["status"] == status}


@pytest.mark.host
def test_without_gaudi_software_it_says_so(capsys):
    assert doctor.main([]) == 1
    output = capsys.readouterr().out
    assert "No trial ran" in output and "To fix: No Gaudi software" in output


@pytest.mark.host
def test_a_broken_dependency_is_not_blamed_on_the_gaudi_software(plant, run):
    plant("transformers", "raise ImportError('tokenizers is too old')")
    assert "optimum-gaudi cannot be imported (ImportError: tokenizers is too old)" in run()[1]["problems"][0]


@pytest.mark.host
def test_the_command_survives_a_broken_torch(plant):
    plant("torch", "raise OSError('libtorch.so is missing')")
    done = subprocess.run([sys.executable, "-m", doctor.__name__], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "")
    assert "torch cannot be imported (OSError: libtorch.so is missing)" in done.stdout


@pytest.mark.host
@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", [], "the process died: Killed"),
        ("import os; print('bad driver', flush=True); os._exit(3)", [], "code 3; its last line: bad driver"),
        ("import threading; threading.Event().wait()", ["--timeout", "0.2"], "no answer in 0.2 s"),
    ],
)
def test_a_crash_or_a_hang_is_reported(plant, run, source, flags, reason):
    plant("torch", source)
    code, report = run(*flags)
    assert code == 1 and reason in report["problems"][0]


@pytest.mark.host
def test_json_holds_no_secret_folder_or_name(plant, run, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "someuser")
    monkeypatch.setattr(platform, "node", lambda: "somehost.internal")
    monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
    monkeypatch.setenv("PT_HPU_UNLISTED", "unlisted")
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "private/cache,false,1024")
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    plant("torch", "raise OSError('someuser@somehost 127.0.0.1 not-a-real-token /data/private/libtorch.so')")
    _, report = run()
    assert "<name>@<name> <address> <secret> <folder>/libtorch.so" in report["problems"][0]
    assert report["variables"] == {"PT_HPU_LAZY_MODE": "0", "PT_HPU_RECIPE_CACHE_CONFIG": "set"}


@pytest.mark.host
@pytest.mark.parametrize(("name", "value"), [("PT_HPU_LAZY_MODE", "true"), ("HABANA_VISIBLE_MODULES", "all")])
def test_a_bad_variable_is_named(plant, run, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    plant("torch", "raise OSError")  # spares the import
    assert run()[1]["problems"][0].startswith(f"{name}={value} ")


@pytest.mark.host
def test_gaudi_software_without_a_card_is_named():
    assert "To fix: The Gaudi software sees no card" in as_text(Findings(cards=0, mode="eager"))


@pytest.mark.host
@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_bad_timeout_is_refused(capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--timeout", seconds])
    assert f"--timeout {seconds} is out of range" in capsys.readouterr().err


# Not on a card: the test process may hold the only one, and the doctor needs it.
@pytest.mark.simulator
@pytest.mark.parametrize(
    ("lazy", "mode", "skipped"), [("0", "eager", GRAPHS), pytest.param("1", "lazy", EAGER_ONLY, marks=pytest.mark.slow)]
)
def test_every_trial_of_the_mode_passes(run, monkeypatch, lazy, mode, skipped):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", lazy)
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", "GAUDI3")
    code, report = run()
    assert with_status(report, "fail") == {}
    assert set(with_status(report, "pass")) == set(TRIALS) - skipped
    assert all("PT_HPU_LAZY_MODE=" in reason for reason in with_status(report, "skip").values())
    assert (code, report["mode"], report["problems"]) == (0, mode, [])


@pytest.mark.slow
@pytest.mark.simulator
def test_wrong_kernels_fail_and_the_other_trials_still_run(plant, run, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0")
    monkeypatch.setenv("HPUSIM_DEVICE_NAME", "GAUDI2")
    plant("sitecustomize", SABOTAGE)
    code, report = run()
    failed = with_status(report, "fail")
    assert set(failed) == {"fused_sdpa_masked", "fused_sdpa_backward", "fused_rms_norm", "fused_adamw"}
    assert "output is off by 2.0%" in failed["fused_rms_norm"] and "died" in failed["fused_adamw"]
    assert set(with_status(report, "skip")) == {"fused_clip_norm", "te_fused_attention", *GRAPHS}
    assert list(report["trials"]) == list(TRIALS)
    assert code == 1 and "fused_rms_norm" in report["problems"][0]
