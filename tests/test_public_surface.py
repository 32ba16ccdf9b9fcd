"""A program written against a release keeps working in every later one.

public_surface.json holds what optimum_gaudi 0.1.0 offers. A release may add to it, but not drop or change an entry.
"""

import inspect
import json
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers as hf

import optimum_gaudi
from optimum_gaudi import (
    GaudiArgumentsMixin,
    GaudiConfig,
    GaudiSeq2SeqTrainer,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainer,
    GaudiTrainerMixin,
    GaudiTrainingArguments,
)

ROOT = Path(__file__).parents[1]
PINNED = json.loads((ROOT / "tests/public_surface.json").read_text())
host = pytest.mark.host


class MixedArguments(GaudiArgumentsMixin, hf.TrainingArguments):
    pass


class MixedTrainer(GaudiTrainerMixin, hf.Trainer):
    pass


each_arguments_class = pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (GaudiTrainingArguments, hf.TrainingArguments),
        (GaudiSeq2SeqTrainingArguments, hf.Seq2SeqTrainingArguments),
        (MixedArguments, hf.TrainingArguments),
    ],
)
each_trainer_class = pytest.mark.parametrize(
    ("ours", "stock"),
    [(GaudiTrainer, hf.Trainer), (GaudiSeq2SeqTrainer, hf.Seq2SeqTrainer), (MixedTrainer, hf.Trainer)],
)


def missing(pinned, found):
    return [name for name in pinned if name not in found]


# Names and signatures


@host
def test_names():
    assert missing(PINNED["__all__"], optimum_gaudi.__all__) == []
    assert {name: getattr(optimum_gaudi, name).__name__ for name in PINNED["__all__"]} == {
        name: name for name in PINNED["__all__"]
    }
    assert re.match(r"\d+\.\d+", optimum_gaudi.__version__)


@host
@pytest.mark.parametrize("path", PINNED["import_paths"])
def test_import_paths(path):
    assert pkgutil.resolve_name(path) is getattr(optimum_gaudi, path.partition(":")[2])


@host
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward", "GRPO"])
def test_trls_classes(name):
    trl = pytest.importorskip("trl")
    for suffix, mixin in (("Trainer", GaudiTrainerMixin), ("Config", GaudiArgumentsMixin)):
        ours = pkgutil.resolve_name(f"optimum_gaudi.trl:Gaudi{name}{suffix}")
        assert issubclass(ours, getattr(trl, name + suffix)) and issubclass(ours, mixin)


@host
def test_set_seed_needs_no_import_of_its_own(monkeypatch):
    monkeypatch.delattr(optimum_gaudi, "utils", raising=False)  # another test may have imported it
    optimum_gaudi.utils.set_seed(1234)
    assert torch.initial_seed() == 1234
    optimum_gaudi.utils.set_seed(seed=4321)
    assert torch.initial_seed() == 4321


def assert_calls_bind(function, names, required, keywords=()):
    """From the required parameters to all, by position or by name, each value reaches the parameter of its name."""
    signature = inspect.signature(function)
    for given in range(required, len(names) + 1):
        for by_position in range(given + 1):
            by_name = {name: name for name in (*names[by_position:given], *keywords)}
            bound = signature.bind(*names[:by_position], **by_name).arguments
            misplaced = {name: value for name, value in bound.items() if isinstance(value, str) and value != name}
            assert misplaced == {}, function


@host
@pytest.mark.parametrize("path", PINNED["signatures"])
def test_signatures(path):
    pinned = PINNED["signatures"][path]
    function = pkgutil.resolve_name(f"optimum_gaudi:{path}")
    assert_calls_bind(function, pinned["required"], len(pinned["required"]))
    assert_calls_bind(function, pinned["required"], len(pinned["required"]), pinned["keywords"])


@host
@each_trainer_class
def test_trainer_methods_take_stocks_calls(ours, stock):
    assert issubclass(ours, stock) and issubclass(ours, GaudiTrainerMixin)
    for name, method in inspect.getmembers(stock, inspect.isfunction):
        if not name.startswith("_"):
            parameters = inspect.signature(method).parameters.values()
            named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
            required = sum(each.default is each.empty for each in named)
            keywords = [each.name for each in parameters if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
            assert_calls_bind(getattr(ours, name), [each.name for each in named], required, keywords)


@host
def test_gaudi_config_attributes():
    values = PINNED["gaudi_config_attributes"]
    assert {name: getattr(GaudiConfig(), name) for name in values} == dict.fromkeys(values)
    config = GaudiConfig(**values, unknown=3)
    assert {name: getattr(config, name) for name in values} == values
    assert config.other_keys["unknown"] == 3
    assert {name: config.to_dict()[name] for name in (*values, "unknown")} == values | {"unknown": 3}
    assert GaudiConfig(use_habana_mixed_precision=True).use_torch_autocast is True


# The trainers' constructors


def constructor_values(stock, folder):
    """A value of its own for each of stock's parameters, in stock's order."""
    kind = GaudiSeq2SeqTrainingArguments if stock is hf.Seq2SeqTrainer else GaudiTrainingArguments
    model = torch.nn.Linear(2, 2)
    values = {
        "model": model,
        "args": kind(str(folder)),
        "data_collator": lambda rows: rows,
        "train_dataset": [1],
        "eval_dataset": [2],
        "processing_class": object(),
        "model_init": None,
        "compute_loss_func": lambda outputs, labels: 0,
        "compute_metrics": lambda predictions: {},
        "callbacks": [hf.TrainerCallback()],
        "optimizers": (torch.optim.SGD(model.parameters()), None),
        "optimizer_cls_and_kwargs": None,
        "preprocess_logits_for_metrics": lambda logits, labels: logits,
    }
    return {name: values[name] for name in inspect.signature(stock).parameters if name in values}


def assert_holds(trainer, values):
    attributes = dict(values)
    assert attributes.pop("callbacks")[0] in trainer.callback_handler.callbacks
    assert attributes.pop("optimizers")[0] is trainer.optimizer
    assert [name for name, value in attributes.items() if getattr(trainer, name) is not value] == []


@host
@each_trainer_class
def test_stocks_order(ours, stock, tmp_path):
    values, config = constructor_values(stock, tmp_path), GaudiConfig()
    for trainer, expected in [
        (ours(*values.values()), None),
        (ours(**values), None),
        (ours(*values.values(), gaudi_config=config), config),
        (ours(**values, gaudi_config=config), config),
    ]:
        assert_holds(trainer, values)
        assert trainer.gaudi_config is expected


@host
@each_trainer_class
@pytest.mark.parametrize("config", [GaudiConfig(), None], ids=["config", "none"])
def test_optimum_habanas_order(ours, stock, config, tmp_path):
    values = constructor_values(stock, tmp_path)
    rest = {name: value for name, value in values.items() if name != "model"}
    for trainer in (ours(values["model"], config, *rest.values()), ours(values["model"], config, **rest)):
        assert_holds(trainer, values)
        assert trainer.gaudi_config is config


@host
def test_a_gaudi_config_may_be_a_path_or_a_dict(tmp_path):
    GaudiConfig(use_fused_adam=False).save_pretrained(tmp_path)
    model, args = torch.nn.Linear(2, 2), GaudiTrainingArguments(str(tmp_path))
    for source in (tmp_path, str(tmp_path / "gaudi_config.json"), {"use_fused_adam": False}):
        assert GaudiTrainer(model, source, args).gaudi_config.use_fused_adam is False
        assert GaudiTrainer(model, args, gaudi_config=source).gaudi_config.use_fused_adam is False


@host
@each_trainer_class
def test_tokenizer_and_gaudi_config_attributes(ours, stock, tmp_path):
    values, tokenizer, other = constructor_values(stock, tmp_path), object(), object()
    trainer = ours(values["model"], values["args"], tokenizer=tokenizer)
    assert trainer.tokenizer is trainer.processing_class is tokenizer
    trainer.tokenizer = other
    assert trainer.tokenizer is trainer.processing_class is other

    trainer.tokenizer, trainer.gaudi_config = None, GaudiConfig(use_fused_adam=False)
    trainer.save_model()
    assert GaudiConfig.from_pretrained(tmp_path).use_fused_adam is False


# Arguments


@host
@each_arguments_class
def test_fields_keep_their_defaults_and_order(ours, stock):
    pinned = PINNED["old_flags"] | PINNED["fields"]
    assert issubclass(ours, stock) and issubclass(ours, GaudiArgumentsMixin)
    # As text, since 0 == False.
    defaults = {field.name: repr(field.default) for field in fields(ours) if field.name in pinned}
    assert defaults == {name: repr(entry["default"]) for name, entry in pinned.items()}
    order = [*inspect.signature(stock).parameters, *pinned]
    parameters = inspect.signature(ours).parameters.values()
    assert [each.name for each in parameters if each.name in order and each.kind is each.POSITIONAL_OR_KEYWORD] == order


@host
@each_arguments_class
def test_fields_keep_their_command_line_forms(ours, stock):
    parser, found, expected = hf.HfArgumentParser(ours, allow_abbrev=False), {}, {}
    for name, entry in (PINNED["old_flags"] | PINNED["fields"]).items():
        for line, value in ({"": entry["default"]} | entry["command_lines"]).items():
            found[name, line] = repr(getattr(parser.parse_args(shlex.split(line)), name))
            expected[name, line] = repr(value)
    assert found == expected


@host
@pytest.mark.parametrize(("switch", "prefixes"), [("fsdp", ["", "fsdp_"]), ("fp8", [""])])
def test_config_keys_are_accepted(switch, prefixes, tmp_path):
    def refusal(key, value):
        try:
            GaudiTrainingArguments(str(tmp_path), **{switch: True, f"{switch}_config": {key: value}})
        except ValueError as error:
            return str(error)

    assert "unheard_of" in refusal("unheard_of", 1)
    pinned = [(key, value) for key, values in PINNED[f"{switch}_config"].items() for value in values]
    assert [error for key, value in pinned for prefix in prefixes if (error := refusal(prefix + key, value))] == []


# Commands and example scripts


def flags_in(help_text):
    """Each flag that the text lists, and whether a value follows it."""
    entries = "\n".join(re.findall(r"^ {1,4}(-.*?)(?: {2}|$)", help_text, re.MULTILINE))
    return {flag: bool(value) for flag, value in re.findall(r"(?<!\S)(--?\w[\w-]*)( [^\s-])?", entries)}


@host
@pytest.mark.parametrize("command", PINNED["commands"])
def test_commands_keep_their_flags_and_import_no_torch(command):
    pinned = PINNED["commands"][command]
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][command] == pinned["entry_point"]
    code = f"""
import pkgutil, sys
try:
    pkgutil.resolve_name({pinned["entry_point"]!r})(["--help"])
finally:
    assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    found = flags_in(result.stdout)
    assert {flag: found.get(flag) for flag in pinned["takes_a_value"]} == pinned["takes_a_value"]


@host
@pytest.mark.parametrize("script", PINNED["examples"])
def test_examples_keep_their_flags(script, monkeypatch, capsys):
    if re.search("trl|dpo|grpo", script) and find_spec("trl") is None:
        pytest.skip("trl is not installed")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert missing(PINNED["examples"][script], flags_in(capsys.readouterr().out)) == []


# Logs


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=host), pytest.param("hpu", marks=pytest.mark.hpu)])
def test_log_keys(job, device):
    trainer = job(max_steps=1, eval_strategy="steps", eval_steps=1).trainer()
    trainer.train()
    trainer.evaluate()
    kinds = ("training", "evaluation_in_training", "final", "evaluation")
    entries = dict(zip(kinds, trainer.state.log_history, strict=True))
    pinned = {kind: PINNED["log_keys"][kind] + PINNED["log_keys_of_every_entry"][device] for kind in kinds}
    assert {kind: missing(pinned[kind], entries[kind]) for kind in kinds} == {kind: [] for kind in kinds}
