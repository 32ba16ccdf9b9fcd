"""The private names of other libraries that we lean on. A release that removes one fails here, by name."""

import inspect
import pkgutil
import re

import pytest
import transformers as hf

from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainerMixin

pytestmark = pytest.mark.host
OVERRIDDEN = {
    "transformers:Trainer": """_build_accelerator_args _clip_grad_norm _get_grad_norm _load_best_model
        _load_from_checkpoint _load_optimizer_and_scheduler _maybe_log_save_evaluate _move_model_to_device
        _prepare_for_training _run_epoch _save _save_checkpoint _save_optimizer_and_scheduler _wrap_model""",
    "transformers:TrainingArguments": "_process_fsdp_args",
}
USED = {
    "transformers:Trainer": "_finish_current_push _get_output_dir _push_from_checkpoint",
    "transformers:TrainingArguments": "_setup_devices",
    "transformers:PreTrainedModel": "_can_set_attn_implementation _from_config _supports_sdpa",
    "torch.distributed:distributed_c10d": "_get_default_store",
}


@pytest.mark.parametrize(
    "name",
    [f"{owner}.{name}" for table in (OVERRIDDEN, USED) for owner, names in table.items() for name in names.split()],
)
def test_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("transformers.core_model_loading", "_weight_conversions"),
        ("transformers.distributed.fsdp", "_is_fsdp_managed_module"),
        ("transformers.integrations.hub_kernels", "_kernels_device"),
        ("transformers.modeling_layers", "_gradient_checkpointing_func"),
        ("transformers.modeling_utils", "_keys_to_ignore_on_save"),
        ("transformers.modeling_utils", "_loss_function"),
        ("transformers.trainer", "_globalstep_last_logged"),
        ("transformers.trainer", "_initial_global_step"),
        ("transformers.trainer", "_tr_loss"),
        ("transformers.trainer", "_train_batch_size"),
        ("accelerate.accelerator", "_is_accelerate_prepared"),
        ("torch.distributed.fsdp._init_utils", "_handle"),
    ],
)
def test_instance_attribute_is_still_in_use(module, name):
    assert re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(module)))


@pytest.mark.parametrize(
    ("ours", "stock"), [(GaudiTrainerMixin, hf.Trainer), (GaudiArgumentsMixin, hf.TrainingArguments)]
)
def test_every_private_override_is_listed(ours, stock):
    private = {
        name for name in dir(ours) if name.startswith("_") and not name.startswith("__") and hasattr(stock, name)
    }
    assert private == set(OVERRIDDEN[f"transformers:{stock.__name__}"].split())
