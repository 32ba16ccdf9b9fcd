"""A release of another library that renames something we depend on is an error at start-up, never a silent change."""

import ast
import inspect
import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import transformers as hf

import optimum_gaudi
from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainerMixin
from optimum_gaudi.internals.names import NAMES, TESTED, check_names
from optimum_gaudi.trainer import upstream
from optimum_gaudi.trainer.post_training import upstream as trl_upstream

pytestmark = pytest.mark.host
PACKAGE = Path(optimum_gaudi.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
CURE = rf"transformers {re.escape(version('transformers'))} has changed .*{{}}.*install 'transformers>=5\.\d+"


def private_overrides(ours, stock):
    return sorted(name for name in vars(ours) if PRIVATE.fullmatch(name) and hasattr(stock, name))


@pytest.mark.parametrize("hook", private_overrides(GaudiTrainerMixin, hf.Trainer))
def test_a_hook_that_is_gone_names_the_versions_to_use(job, monkeypatch, hook):
    monkeypatch.delattr(hf.Trainer, hook)
    with pytest.raises(RuntimeError, match=CURE.format(hook)):
        optimum_gaudi.GaudiTrainer()


@pytest.mark.parametrize(
    ("hook", "changed"),
    [("_run_epoch", lambda self, model, epoch, loader: None), ("_clip_grad_norm", lambda self: None)],
)
def test_so_does_a_hook_with_other_parameters(monkeypatch, hook, changed):
    monkeypatch.setattr(hf.Trainer, hook, changed)
    with pytest.raises(RuntimeError, match=CURE.format(hook)):
        optimum_gaudi.GaudiTrainer()


def test_a_script_may_still_patch_a_hook(job, monkeypatch):
    calls = []
    monkeypatch.setattr(hf.Trainer, "_get_grad_norm", lambda self, m, grad_norm=None: calls.append(m))
    monkeypatch.setattr(hf.Trainer, "_save", lambda *_: None)
    monkeypatch.setattr(hf.Trainer, "_load_from_checkpoint", lambda self, path: None)
    job(max_steps=1).trainer().train()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("source", "in_use"),
    [
        ("class A:\n    def run(self):\n        self._hook()", True),
        ("def run(model):\n    return getattr(model, '_hook')", True),
        ("class A:\n    def _hook(self):\n        pass", False),
        ("def run():\n    'Once called _hook.'  # _hook", False),
    ],
    ids=["called", "looked up", "never called", "in comments"],
)
def test_only_a_name_that_code_uses_counts(tmp_path, monkeypatch, request, source, in_use):
    module = "transformers." + re.sub(r"\W", "_", request.node.name)
    (tmp_path / f"{module.partition('.')[2]}.py").write_text(source)
    monkeypatch.setattr(sys.modules["transformers"], "__path__", [*hf.__path__, str(tmp_path)])
    try:
        check_names({module: "_hook"})
    except RuntimeError as error:
        assert not in_use and re.search(CURE.format("_hook"), str(error))
    else:
        assert in_use


def test_the_arguments_check_too(job, monkeypatch):
    assert private_overrides(GaudiArgumentsMixin, hf.TrainingArguments) == ["_process_fsdp_args"]
    monkeypatch.setitem(NAMES, "transformers.training_args", "_process_fsdp_args _renamed")
    with pytest.raises(RuntimeError, match=CURE.format("_renamed")):
        job().arguments()


def test_our_overrides_take_what_stock_passes():
    for hook in private_overrides(GaudiTrainerMixin, hf.Trainer):
        stock = inspect.signature(getattr(hf.Trainer, hook)).parameters
        named = {name: None for name, parameter in stock.items() if parameter.kind is not parameter.VAR_KEYWORD}
        assert inspect.signature(getattr(GaudiTrainerMixin, hook)).bind(**named)


def foreign_private_names():
    """Each private attribute that the package reads but does not define, with the files that read it."""
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    nodes = [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_stand_in", "_placeholder_guard", "_loaded_for_sharding", "_incomplete", "_runners", "_fused_rotary"}
    ours |= {"_fused_attention", "_has_cheap_fp8_defaults", "_gaudi_handed_over", "_gaudi_distributed"}
    ours |= {"_stored_in_fp8", "_fp8", "_scale", "_bias"}  # the last three are endings of names
    ours |= {"_replace", "_asdict", "_exit"}  # public in Python's own library
    ours |= {node.attr for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef) and not hasattr(hf.Trainer, node.name)}
    found = {}
    for file, node in nodes:
        name = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else ""
        if isinstance(name, str) and PRIVATE.fullmatch(name) and name not in ours:
            found.setdefault(name, set()).add(file)
    return found


def test_private_names_stay_in_a_few_files_and_are_all_checked():
    found = foreign_private_names()
    in_trainer = {f"trainer/{folder}{name}.py" for folder in ("", "post_training/") for name in ("upstream", "mixin")}
    assert {file for file in set().union(*found.values()) if not file.startswith("internals/")} == in_trainer
    checked = {*upstream.HOOKS, *upstream.ATTRIBUTES.split(), *" ".join(NAMES.values()).split()}
    checked |= set(" ".join(trl_upstream.NAMES.values()).split())
    assert found.keys() - checked == {
        "_dynamo",  # torch's documented way to these settings
        "_get_sequence_number_for_group",  # a method in C++, so that calling it would raise if it were gone
        "_fsdp_param_group",  # a property of FSDP2's state, which raises likewise
        "_version",  # a tensor's, so that reading it would raise if it were gone
        "_compute_loss",  # TRL's, which is only looked for
        "_apply_post_expert_norm",  # not in the lowest transformers; read only where the experts declare it
    }


def test_the_advised_versions_begin_where_the_requirements_do():
    requirements = " ".join(tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["dependencies"])
    for library in ("transformers", "accelerate", "torch"):
        assert library + TESTED[library].partition(",")[0] in requirements


def test_so_does_trls():
    extras = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert TESTED["trl"].startswith(f">={trl_upstream.LOWEST},")
    assert f"trl>={trl_upstream.LOWEST},<2" in extras["trl"]


def test_trls_trainers_check_its_names(monkeypatch):
    pytest.importorskip("trl")
    from optimum_gaudi.trl import GaudiDPOTrainer

    monkeypatch.setitem(trl_upstream.NAMES, "trl.trainer.dpo_trainer", "_renamed")
    with pytest.raises(RuntimeError, match=r"trl \S+ has changed _renamed.*install 'trl>="):
        GaudiDPOTrainer("a/model")
