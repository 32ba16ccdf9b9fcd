"""The rules of structure that CONTRIBUTING.md gives."""

import gc
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers as hf

import optimum_gaudi
from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiTrainer

from .support.marks import slow
from .support.runs import forget_earlier_runs

pytestmark = pytest.mark.host
PACKAGE = Path(optimum_gaudi.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"import .*\b(Ddp|Fsdp[12]?|Zero|Spmd)\b|isinstance\(\S*layout|\.sharded\b|is_deepspeed_enabled", "layouts/"),
        (r"override\((trainer|args|self\.args|self\.trainer)\b", "trainer/upstream.py"),
        (r"\.forward = |\"forward\"[],]|forward=Method", "forwards.py"),
        (r"\bargs\b[.:]", ("trainer/", "settings/", "training_args.py", "internals/", "cli/")),
        (r"import_module\(f?\"(habana|torch_xla)|import (habana|torch_xla)", ("devices/", "doctor/")),
    ],
    ids=["a concrete layout", "a swap on the trainer", "a new forward", "the arguments", "a vendor's package"],
)
def test_each_kind_of_knowledge_has_its_place(pattern, allowed):
    files = [file for file, source in SOURCES.items() if re.search(pattern, source)]
    assert files and [file for file in files if not file.startswith(allowed)] == []


def test_the_mixin_adds_one_private_attribute_and_none_comes_later(job):
    run = job(max_steps=2, save_strategy="steps", save_steps=1)
    added = {}
    for stock in (True, False):
        trainer = run.trainer(stock) if stock else run.but(fp8=True).trainer()
        built = set(vars(trainer))
        owned = set() if stock else set(vars(trainer._gaudi))
        trainer.train()
        trainer.evaluate()
        added[stock] = built, set(vars(trainer))
        forget_earlier_runs()
    for ours, theirs in zip(added[False], added[True], strict=True):
        assert ours - theirs == {"gaudi_config", "_gaudi"}
    assert set(vars(trainer._gaudi)) == owned


def outliving_the_trainer(job):
    trainer = job.trainer()
    gc.disable()
    try:
        trainer.train()
        trainer.evaluate()
        parts = {"trainer": trainer, "model": trainer.model, "accelerator": trainer.accelerator}
        parts |= {"optimizer": trainer.optimizer, "loader": trainer.callback_handler.train_dataloader}
        parts["embedding"] = trainer.model.get_input_embeddings()
        alive = {name: weakref.ref(part) for name, part in parts.items()}
        del trainer, parts
        return {name for name, part in alive.items() if part() is not None}
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("one", "llama"),
        ("ddp", "llama"),
        slow("ddp", "llava"),
        *(slow(n, "llama") for n in ("fsdp1", "fsdp2", "zero3")),
    ],
)
def test_a_deleted_trainer_is_freed_without_the_garbage_collector(job, on_layout, name, kind):
    in_cycles = set() if name in ("one", "ddp") else {"model", "embedding"}  # of the sharding engines' own making
    for alive in on_layout(name, outliving_the_trainer, job(kind, max_steps=1)):
        assert alive <= in_cycles


def test_a_pickled_accelerator_outlives_its_trainer(job):
    """Ray's search for hyperparameters pickles it."""
    accelerator = pickle.loads(pickle.dumps(job().trainer().accelerator))
    gc.collect()
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(4), 2))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_arguments_that_change_after_construction_take_effect(job, caplog):
    trainer = job(max_steps=1).trainer()
    trainer.args.fp8, trainer.args.attn_implementation, trainer.args.chunked_loss = True, "eager", False
    trainer.train()
    assert all(text in caplog.text for text in ("14 layers converted", "eager attention", "loss: skip_padding."))


def test_callbacks_that_outlive_their_trainer_do_not_keep_its_model(job):
    trainer = job(max_steps=1, fp8=True).trainer()
    trainer.train()
    callbacks, model = trainer.callback_handler.callbacks, weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert callbacks and model() is None


@pytest.mark.parametrize(("ours", "stock"), [(GaudiTrainer, hf.Trainer), (GaudiSeq2SeqTrainer, hf.Seq2SeqTrainer)])
def test_help_shows_the_real_parameters(ours, stock):
    expected = [*inspect.signature(stock).parameters, "gaudi_config", "tokenizer"]
    assert list(inspect.signature(ours).parameters) == expected
    assert all(name in pydoc.render_doc(ours.__init__) for name in expected)


MISTAKES = """
import torch
from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
class Mistaken(GaudiTrainer):
    def method(self) -> None:
        self._gaudi.layuot.finish_gradients()
        self._gaudi.layout.finish_gradeints()
        self._gaudi.device.no_such_method()
        self.args.no_such_flag
        self.args.max_hpu_grahps
        torch.wehre
GaudiTrainer(trian_dataset=[])
GaudiTrainingArguments(fp9=True)
GaudiTrainer(args=GaudiTrainingArguments("out", fp8=True, fsdp=True), gaudi_config="Habana/gpt2").train(True)
"""


@pytest.mark.slow
def test_mypy_finds_mistyped_names(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", tmp_path / "script.py"]
    report = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, timeout=900).stdout
    assert re.findall(r"\.py:(\d+): error", report) == ["6", "7", "8", "9", "10", "11", "12", "13"], report


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["bitsandbytes", "datasets", "deepspeed", "peft", "trl"]))
from optimum_gaudi import *
"""


ASKS_FOR_TRL = """
try:
    import optimum_gaudi.trl
except ImportError as error:
    print(error)
"""


def test_the_package_imports_without_its_extras():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS + ASKS_FOR_TRL], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "pip install 'optimum-gaudi[trl]'" in done.stdout
