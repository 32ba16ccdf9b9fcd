import getpass
import json
import os
import platform
import re
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from optimum_gaudi.cli import doctor
from optimum_gaudi.devices.hpu_checks import CHECKS
from optimum_gaudi.doctor import runner
from optimum_gaudi.doctor.group_trials import GROUP_TRIALS
from optimum_gaudi.doctor.report import as_json, as_text
from optimum_gaudi.doctor.runner import Findings
from optimum_gaudi.doctor.trials import STAGES, TRIALS

EVERY_TRIAL = [*TRIALS, *STAGES["in_graphs"], *GROUP_TRIALS]
GRAPHS = {"hpu_graphs_inference", "hpu_graphs_training"}
EAGER_ONLY = {"torch_compile", "te_compile", "fused_compiled", "fsdp1", "fsdp2", "te_fsdp1", "te_fsdp2"}

# Planted in the trials' process: kernels that are slightly wrong, one that is missing and one that kills the process.
SABOTAGE = """
import os, sys
if {"one_card", "in_graphs"} & {*sys.orig_argv}:
    import torch
    from habana_frameworks.torch.hpex import kernels, normalization, optimizers

    sdpa, rms_norm = kernels.FusedSDPA.apply, normalization.FusedRMSNorm.apply
    kernels.FusedSDPA.apply = lambda q, k, v, mask, *rest: sdpa(q, k, v, None, *rest)
    normalization.FusedRMSNorm.apply = lambda values, weight, eps: rms_norm(values, weight, eps) * 1.02
    optimizers.FusedAdamW.step = lambda self: os.kill(os.getpid(), 9)
    del normalization.FusedClipNorm
"""

# FSDP1 gives the right result without sharding, FSDP2 shards but sums its gradients, and rank 1 dies in hccl.
BROKEN_SHARDING = """
import functools, os, sys
if "group" in sys.orig_argv:
    import torch
    from torch.distributed import fsdp

    whole = fsdp.ShardingStrategy.NO_SHARD
    fsdp.FullyShardedDataParallel.__init__ = functools.partialmethod(
        fsdp.FullyShardedDataParallel.__init__, sharding_strategy=whole
    )
    force_sum = fsdp.FSDPModule.set_force_sum_reduction_for_comms
    fsdp.FSDPModule.set_force_sum_reduction_for_comms = lambda unit, on: (
        force_sum(unit, on), unit.set_gradient_divide_factor(1.0)
    )
    if os.environ["RANK"] == "1":
        torch.distributed.broadcast = lambda *_, **__: os.kill(os.getpid(), 9)
"""

# Stands in for torch. Each process notes what it was given, and rank 1 waits until rank 0 has done so.
RANKS = """
import json, os, pathlib, time
folder, rank = pathlib.Path(__file__).parent, os.environ.get("RANK", "alone")
(folder / rank).write_text(json.dumps(dict(os.environ, pid=os.getpid())))
(folder / rank).rename(folder / f"{rank}.json")
if rank == "1":
    while not (folder / "0.json").exists():
        time.sleep(0.01)
    %s
if rank != "alone":
    time.sleep(600)
raise OSError("no card")
"""

BROKEN_BENCH = """
import os, sys
if "eager" in sys.orig_argv:
    os._exit(7)
if "compiled" in sys.orig_argv:
    from optimum_gaudi import GaudiTrainer
    GaudiTrainer.training_step = lambda *_, **__: os.kill(os.getpid(), 9)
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
def test_no_stage_of_trials_is_taken_for_a_bench_mode():
    assert not {*STAGES, "group"} & {*runner.BENCH_MODES}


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


@pytest.mark.host
def test_a_card_that_is_taken_names_the_variable():
    assert "HABANA_VISIBLE_MODULES" in as_text(Findings(cards=8, setup_failure=("card", "busy")))


@pytest.mark.host
def test_the_page_on_cards_names_each_trial():
    page = (Path(__file__).parents[2] / "docs/testing-on-a-card.md").read_text()
    assert set(EVERY_TRIAL) - set(re.findall(r"`(\w+)`", page)) == set()


# Two ranks


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.host
@pytest.mark.parametrize(
    ("rank_1", "timeout", "reason"),
    [
        ("os.kill(os.getpid(), 9)", 60, "the process died: Killed"),
        ("raise OSError('card 5 is busy')", 60, "OSError: card 5 is busy"),
        pytest.param("time.sleep(600)", 5, "no answer in 5 s (--timeout)", marks=pytest.mark.slow),
    ],
)
def test_when_one_rank_fails_both_end_and_one_card_is_tried(plant, tmp_path, monkeypatch, rank_1, timeout, reason):
    monkeypatch.setenv("HLS_MODULE_ID", "4")
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "4,5")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.2")
    plant("torch", RANKS % rank_1)
    findings = runner.run_group(Findings(cards=2), timeout)
    assert findings.pair_failure == reason
    assert "name two in HABANA_VISIBLE_MODULES" in as_text(findings)
    for rank in "01":
        given = json.loads((tmp_path / f"{rank}.json").read_text())
        assert (given["LOCAL_RANK"], given["WORLD_SIZE"], given["HCCL_SOCKET_IFNAME"]) == (rank, "2", "lo")
        assert not {"HLS_MODULE_ID", "MASTER_ADDR"} & set(given) and is_gone(given["pid"])
    assert json.loads((tmp_path / "alone.json").read_text())["HLS_MODULE_ID"] == "4"


@pytest.mark.host
@pytest.mark.parametrize(("cards", "modules"), [(1, None), (8, "3")])
def test_one_card_gets_one_rank(plant, tmp_path, monkeypatch, cards, modules):
    if modules:
        monkeypatch.setenv("HABANA_VISIBLE_MODULES", modules)
    plant("torch", RANKS % "raise OSError")
    runner.run_group(Findings(cards=cards), 60)
    assert [path.stem for path in tmp_path.glob("*.json")] == ["alone"]


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_a_killed_doctor_leaves_no_process_on_the_card(plant, tmp_path):
    plant("torch", (RANKS % "pass").replace('raise OSError("no card")', "time.sleep(600)"))

    def eventually(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    with subprocess.Popen(
        [sys.executable, "-m", doctor.__name__], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as parent:
        started = eventually((tmp_path / "alone.json").exists)
        parent.kill()
    assert started and eventually(lambda: is_gone(json.loads((tmp_path / "alone.json").read_text())["pid"]))


# The report's file


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing/report.json", "No such file"), (".", "not a regular file"), ("notes.json", "is not a report of")],
)
def test_a_bad_report_path_is_refused_before_the_run(tmp_path, monkeypatch, capsys, name, reason):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    monkeypatch.setattr(doctor, "examine", lambda *_: pytest.fail("the run began"))
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--bench", "--report", str(tmp_path / name)])
    assert reason in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


@pytest.mark.host
def test_the_report_replaces_only_an_earlier_report(tmp_path, monkeypatch, run, capsys):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "gaudi-doctor-report.json"
    for card in ("GAUDI2", "GAUDI3"):
        monkeypatch.setattr(doctor, "examine", lambda *_, card=card: Findings(cards=1, card=card))
        assert run("--bench")[1] == json.loads(path.read_text()) and card in path.read_text()
    monkeypatch.setattr(doctor, "examine", lambda *_: path.write_text("written meanwhile") and Findings())
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--bench"])
    assert path.read_text() == "written meanwhile" and "No trial ran" in capsys.readouterr().out


@pytest.mark.host
def test_the_log_of_a_bench_mode_is_anonymized():
    outcomes = {"fp8": {"status": "fail", "reason": "no /data/private/x.so"}}
    report = as_json(Findings(outcomes=outcomes, logs={"fp8": ["goes on uncompiled: /data/private/y.py"]}))
    assert "private" not in report and json.loads(report)["bench"]["fp8"]["log"] == [
        "goes on uncompiled: <folder>/y.py"
    ]


# The comparisons, in this process


def kernel(name):
    if name == "mixture_of_experts":
        return torch.ops.hpu.mixture_of_experts.fused_weights
    modules = (
        import_module(f"habana_frameworks.torch.hpex.{each}") for each in ("kernels", "normalization", "optimizers")
    )
    return next(getattr(module, name) for module in modules if hasattr(module, name))


@pytest.mark.hpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_in_any_mode_and_draws_no_random_number(name):
    before = torch.get_rng_state(), torch.hpu.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("hpu", torch.bfloat16), torch.autocast("cpu"), torch.device("meta"):
            CHECKS[name](kernel(name))
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.hpu.get_rng_state())))


@pytest.mark.hpu
@pytest.mark.parametrize("name", ["FusedSDPA", "FusedRMSNorm", "RotaryPosEmbeddingHelperV2", "mixture_of_experts"])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda output: output * 1.05, "output is off by"),
        (lambda output: output * torch.nan, "output is not finite"),
        (lambda output: output * 2 - output.detach(), "gradient of input 0 is off by"),
    ],
    ids=["output", "nan", "gradient"],
)
def test_a_check_notices_a_wrong_result_even_without_gradients_on(name, spoil, reason):
    right = getattr(kernel(name), "apply", kernel(name))

    def wrong(*positional, **keywords):
        return spoil(right(*positional, **keywords))

    with torch.no_grad(), pytest.raises(AssertionError, match=reason):
        CHECKS[name](wrong if name == "mixture_of_experts" else SimpleNamespace(apply=wrong))


def changing(function, change):
    """`function`, with its positional arguments changed."""
    return SimpleNamespace(apply=lambda *given: function.apply(*change(*given)))


MISREADINGS = {
    "no mask": ("FusedSDPA", lambda k: changing(k, lambda *given: (*given[:3], None, *given[4:]))),
    "default scale": ("FusedSDPA", lambda k: changing(k, lambda *given: given[:6])),
    "no epsilon": ("FusedRMSNorm", lambda k: changing(k, lambda values, weight, eps: (values, weight, 0.0))),
    "one row's positions": (
        "RotaryPosEmbeddingHelperV2",
        lambda k: changing(k, lambda *given: (*given[:3], given[3] % given[3].shape[1])),
    ),
    "always silu": ("mixture_of_experts", lambda k: lambda **given: k(**given | {"activation": "silu"})),
    "no router gradient": (
        "mixture_of_experts",
        lambda k: lambda **given: k(**given | {"router_weights": given["router_weights"].detach()}),
    ),
    "no decay": ("FusedAdamW", lambda k: lambda weights, **given: k(weights, **given | {"weight_decay": 0.0})),
    "no bias correction": ("FusedAdamW", lambda k: lambda weights, **given: k(weights, **given, bias_correction=False)),
    "always clips": ("FusedClipNorm", lambda k: lambda weights, limit: k(weights, 1.0)),
    "never clips": ("FusedClipNorm", lambda k: lambda weights, limit: k(weights, 1e9)),
}


@pytest.mark.hpu
@pytest.mark.parametrize(("name", "misread"), MISREADINGS.values(), ids=MISREADINGS)
def test_a_check_notices_a_kernel_that_misreads_its_arguments(name, misread):
    with pytest.raises(AssertionError, match=r"is off by|there is no gradient"):
        CHECKS[name](misread(kernel(name)))


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({False: None}, "call 16 had scales before any forced measurement"),
        ({True: False}, "output just after a forced measurement is off by"),
    ],
    ids=["measures unasked", "cannot be forced"],
)
def test_an_engine_with_a_schedule_of_its_own_fails(monkeypatch, change, reason):
    engine = import_module("intel_transformer_engine")
    right = engine.fp8_autocast

    def wrong(force_measurement, **others):
        return right(force_measurement=change.get(force_measurement, force_measurement), **others)

    monkeypatch.setattr(engine, "fp8_autocast", wrong)
    with pytest.raises(AssertionError, match=reason):
        TRIALS["te_force_measurement"]()


@pytest.mark.simulator
def test_an_engine_that_never_casts_its_weight_again_fails(monkeypatch):
    kind = import_module("intel_transformer_engine").Linear
    right, firsts = kind.forward, iter([True])

    def wrong(self, values, is_first_microbatch=None, **others):
        return right(self, values, is_first_microbatch=is_first_microbatch and next(firsts, False), **others)

    monkeypatch.setattr(kind, "forward", wrong)
    with pytest.raises(AssertionError, match="output with a weight that was just cast is off by"):
        TRIALS["te_first_microbatch"]()


@pytest.mark.slow
@pytest.mark.simulator
def test_an_engine_that_compiles_again_at_each_call_fails(monkeypatch):
    monkeypatch.setenv("PT_TE_CUSTOM_OP", "1")
    kind = import_module("intel_transformer_engine").Linear
    right = kind.forward

    def wrong(self, *positional, **keywords):
        self.tally = getattr(self, "tally", "") + "|"
        return right(self, *positional, **keywords)

    monkeypatch.setattr(kind, "forward", wrong)
    with pytest.raises(RuntimeError, match="Detected recompile"):
        STAGES["in_graphs"]["te_compile"]()


# Whole stages. Not on a card: the test process may hold the only one, and the doctor needs it.


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives child processes a simulated machine of their own."""

    def machine(cards, name="GAUDI3", lazy="0"):
        for variable in ("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID", "PT_TE_CUSTOM_OP"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HPUSIM_MACHINE", str(tmp_path))
        monkeypatch.setenv("HPUSIM_CARDS", str(cards))
        monkeypatch.setenv("HPUSIM_DEVICE_NAME", name)
        monkeypatch.setenv("PT_HPU_LAZY_MODE", lazy)

    return machine


def report_of(findings):
    return json.loads(as_json(findings))


@pytest.mark.simulator
def test_the_trials_of_one_card_pass(machine):
    machine(1)
    report = report_of(runner.run_stage("one_card", Findings(), 300))
    assert with_status(report, "fail") == {} and set(with_status(report, "pass")) == set(TRIALS) - GRAPHS


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize(
    ("lazy", "cards", "skipped", "timed"),
    [("0", 2, GRAPHS, ["eager", "compiled", "fp8"]), ("1", 1, EAGER_ONLY, ["eager"])],
    ids=["eager on two cards", "lazy on one"],
)
def test_every_trial_and_bench_mode_passes(capsys, tmp_path, machine, lazy, cards, skipped, timed):
    machine(cards, lazy=lazy)
    code = doctor.main(["--bench", "--report", str(tmp_path / "report.json")])
    report, text = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr().out
    assert (code, report["problems"], list(report["trials"])) == (0, [], EVERY_TRIAL)
    assert set(with_status(report, "skip")) == skipped
    assert all("PT_HPU_LAZY_MODE=" in reason for reason in with_status(report, "skip").values())
    assert report["group_ranks"] == cards and ("sharding itself was not tried" in text) == (cards == 1)
    assert report["simulated"] and "Its times mean nothing" in text

    bench = report["bench"]
    assert list(bench) == list(runner.BENCH_MODES)
    assert [mode for mode in bench if bench[mode]["status"] == "pass"] == timed
    for mode in timed:
        figures, log = bench[mode], "\n".join(bench[mode]["log"])
        assert figures["final_loss"] == pytest.approx(bench["eager"]["final_loss"], rel=0.02)
        assert (figures["graph_compilations"] > 0) == ("with hpu_backend" in log) == (mode != "eager")
        assert ("layers converted" in log) == (mode == "fp8")
        assert (figures["cpu_fallbacks"], figures["late_compilations"]) == (0, 0)
        assert re.search(rf"^{mode} .* {figures['tokens_per_second']} .* {figures['final_loss']} ", text, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.simulator
def test_wrong_kernels_fail_and_the_other_trials_still_run(plant, run, machine):
    machine(1, "GAUDI2")
    plant("sitecustomize", SABOTAGE)
    code, report = run()
    failed = with_status(report, "fail")
    masked = {f"fused_sdpa_{kind}" for kind in ("masked", "backward", "views", "long", "tiled")}
    assert set(failed) == {*masked, "fused_compiled", "fused_rms_norm", "fused_adamw", "fused_adamw_flat"}
    assert "output is off by 2.0%" in failed["fused_rms_norm"] and "died" in failed["fused_adamw"]
    assert set(with_status(report, "skip")) == {"fused_clip_norm", "te_fused_attention", *GRAPHS}
    assert list(report["trials"]) == EVERY_TRIAL
    assert code == 1 and "fused_rms_norm" in report["problems"][0]


@pytest.mark.slow
@pytest.mark.simulator
def test_broken_sharding_fails_on_two_cards(plant, machine):
    machine(2)
    plant("sitecustomize", BROKEN_SHARDING)
    report = report_of(runner.run_group(Findings(cards=2), 300))
    failed = with_status(report, "fail")
    assert list(failed) == list(GROUP_TRIALS) and report["group_ranks"] == 2
    assert "died: Killed" in failed["hccl"]
    assert all("not sharded: a rank holds 544 of 544" in failed[name] for name in ("fsdp1", "te_fsdp1"))
    assert all(re.search(r"output of step \d is off by", failed[name]) for name in ("fsdp2", "te_fsdp2"))
    assert 'fsdp_config={"version": 1}' in report["problems"][-1]


@pytest.mark.slow
@pytest.mark.simulator
def test_a_bench_mode_that_fails_costs_only_that_mode(plant, machine):
    machine(1)
    plant("sitecustomize", BROKEN_BENCH)
    report = report_of(runner.run_bench(Findings(), 300))
    eager, compiled, fp8 = report["bench"].values()
    assert "exited with code 7" in eager["reason"] and fp8["status"] == "pass"
    assert "died: Killed" in compiled["reason"] and "Set-up" in compiled["log"][0]
    assert "the bench's eager mode, the bench's compiled mode" in report["problems"][0]
