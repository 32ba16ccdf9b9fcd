"""Whatever the defaults do to a batch, every kind of PEFT adapter must learn what it learns under stock Trainer."""

from dataclasses import fields

import peft
import pytest
import torch
from peft.tuners.lora import config as lora

from ..support.internals import pretend_to_compile_per_shape
from ..support.models import DECODER, collate, examples
from ..support.runs import forget_earlier_runs
from .updates import distance, trainable

pytestmark = [pytest.mark.slow, pytest.mark.host]

LAYERS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
LOW_RANK = LAYERS | {"r": 4}
PROMPT = {"num_virtual_tokens": 4}
INVOCATION = [7, 8]
STEPS = 4

# type: (a learning rate that moves it, settings)
TYPES = {
    "ADALORA": (5, LAYERS | {"total_step": STEPS, "lora_alpha": 256, "orth_reg_weight": 0.01}),
    "ADAMSS": (1, LAYERS | {"r": 8, "num_subspaces": 2}),
    "ADAPTION_PROMPT": (1, {"adapter_len": 4, "adapter_layers": 2}),
    "BEFT": (1, LAYERS),
    "BOFT": (1, LAYERS),
    "C3A": (100, LAYERS | {"block_size": 8}),
    "CARTRIDGE": (10, PROMPT),
    "CPT": (1, {"cpt_token_ids": [3, 4, 5, 6], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}),
    "DEFT": (10, LOW_RANK),
    "DELORA": (1, LOW_RANK),
    "FOURIERFT": (3, LAYERS | {"n_frequency": 64}),
    "FROD": (1, LAYERS),
    "GLORA": (1, LOW_RANK),
    "GRALORA": (1, LOW_RANK | {"alpha": 8}),
    "HIRA": (100, LOW_RANK),
    "HRA": (1, LOW_RANK),
    "IA3": (3, {}),
    "LILY": (1, LOW_RANK),
    "LN_TUNING": (3, {}),
    "LOHA": (10, LOW_RANK),
    "LOKR": (1, LOW_RANK),
    "LORA": (1, LOW_RANK),
    "MISS": (1, LOW_RANK),
    "MULTITASK_PROMPT_TUNING": (1, PROMPT | {"num_tasks": 2}),
    "OFT": (1, LAYERS | {"oft_block_size": 8}),
    "OSF": (1, LAYERS),
    "PACA": (1, LOW_RANK),
    "PEANUT": (10, LOW_RANK),
    "POLY": (100, LOW_RANK | {"n_tasks": 2}),
    "PREFIX_TUNING": (10, PROMPT),
    "PROMPT_TUNING": (30, PROMPT),
    "PSOFT": (1, LOW_RANK),
    "PVERA": (10, LOW_RANK),
    "P_TUNING": (1, PROMPT | {"encoder_hidden_size": 8}),
    "RANDLORA": (1, LOW_RANK | {"randlora_alpha": 8}),
    "ROAD": (1, LAYERS | {"group_size": 8}),
    "SHADOW": (1, {"shadow_dropout": 0.0}),
    "SHIRA": (1, LOW_RANK),
    "SUPERTUNING": (1, LAYERS | {"sparsity": 0.8}),
    "TINYLORA": (1, LAYERS),
    "TRAINABLE_TOKENS": (1, {"token_indices": list(range(20))}),
    "UNILORA": (100, LOW_RANK),
    "VBLORA": (7, LOW_RANK | {"num_vectors": 8, "vector_length": 8}),
    "VERA": (15, LOW_RANK),
    "WAVEFT": (1, LAYERS | {"n_frequency": 64}),
    "XLORA": (1, {"hidden_size": DECODER["hidden_size"], "xlora_dropout_p": 0.0}),
}

# A LoraConfig field: (learning rate, a function for its value, as an older PEFT may lack the class)
VARIANTS = {
    "use_dora": (1, lambda: True),
    "alora_invocation_tokens": (1, lambda: INVOCATION),
    "use_bdlora": (1, lambda: lora.BdLoraConfig(["down_proj"], ["q_proj", "v_proj"], nblocks=2)),
    "velora_config": (1, lambda: lora.VeloraConfig(num_groups=4)),
    "monteclora_config": (1, lambda: lora.MontecloraConfig()),
    "kasa_config": (1, lambda: lora.KasaConfig()),
    "init_lora_weights": (1, lambda: "mica"),
}

UNTRAINABLE = {"arrow_config": "it only routes between frozen adapters"}
READ_TASK_IDS = {"POLY", "MULTITASK_PROMPT_TUNING"}


def variant_fields():
    known = VARIANTS | UNTRAINABLE
    return [one.name for one in fields(peft.LoraConfig) if one.name in known or one.metadata.get("is_lora_variant")]


def saved_adapters(job, folder):
    folders = [str(folder / name) for name in "ab"]
    for seed, path in enumerate(folders):
        model = job().model(stock=True)
        torch.manual_seed(seed)
        peft.get_peft_model(model, peft.LoraConfig(**LOW_RANK, init_lora_weights=False)).save_pretrained(path)
    return folders


def with_invocation(row):
    ids, start = row["input_ids"], len(row["input_ids"]) // 3
    return row | {"input_ids": ids[:start] + INVOCATION + ids[start + len(INVOCATION) :]}


def learned(run, config, stock=False, like_gaudi=False):
    """The update to the trained weights, and how far it moved the logits."""
    data = [with_invocation(row) for row in examples("causal")]

    def collator(rows):
        batch = collate(rows)
        return batch | {"task_ids": batch["input_ids"][:, 0] % 2} if config.peft_type in READ_TASK_IDS else batch

    def logits():
        with torch.no_grad():
            return model.eval()(**collator(data[:6])).logits

    forget_earlier_runs()
    args = run.arguments(stock)
    model = peft.get_peft_model(run.model(stock), config)
    trainer = run.trainer(stock, model, args=args, train_dataset=data, data_collator=collator)
    if like_gaudi:
        pretend_to_compile_per_shape(trainer)
    start, before = trainable(model), logits()
    trainer.train()
    return trainable(model) - start, distance(logits(), before)


def assert_same_update(job, rate, make_config):
    no_cache = {"use_cache": False}  # X-LoRA refuses one
    run = job("llama", config=no_cache, optim="sgd", learning_rate=rate, max_steps=STEPS, weight_decay=0.0)
    expected, moved = learned(run, make_config(), stock=True)
    errors = [distance(learned(run, make_config(), like_gaudi=on)[0], expected) for on in (False, True)]
    assert moved > 0.05  # most adapters start as the identity, where wrong batching could not show
    assert errors == pytest.approx([0, 0], abs=1e-3)


@pytest.mark.parametrize("name", [kind.value for kind in peft.PeftType])
def test_each_type_learns_what_it_does_under_stock(job, name, tmp_path):
    rate, settings = TYPES[name]
    if name == "ADAMSS":
        pytest.importorskip("sklearn")
    if name == "XLORA":
        settings = settings | {"adapters": dict(zip("01", saved_adapters(job, tmp_path), strict=True))}
    assert_same_update(job, rate, lambda: peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize("field", [name for name in variant_fields() if name not in UNTRAINABLE])
def test_each_lora_variant_learns_what_it_does_under_stock(job, field):
    rate, value = VARIANTS[field]
    assert_same_update(job, rate, lambda: peft.LoraConfig(task_type="CAUSAL_LM", **LOW_RANK, **{field: value()}))


def test_stock_cannot_train_arrow(job, tmp_path):
    model = peft.create_arrow_model(job().model(stock=True), saved_adapters(job, tmp_path), peft.ArrowConfig(top_k=2))
    with pytest.raises(RuntimeError, match="does not require grad"):
        job().trainer(stock=True, model=model).train()
