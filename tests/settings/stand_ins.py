"""Tiny local stand-ins for the models, data sets and config files that optimum-habana's commands name.

A local folder wins over the Hub, so each is put at the path that the command gives.
"""

import json
from pathlib import Path

import torch
import transformers as hf
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import new as new_image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SYMBOLS = ["<pad>", "</s>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
TOKENS = {"vocab_size": len(SYMBOLS), "bos_token_id": 1, "eos_token_id": 1}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = TOKENS | LAYERS | {"intermediate_size": 48, "max_position_embeddings": 128}
GPT = TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
T5 = TOKENS | {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}

# Part of a model's name: (model class, model type, config). The first match counts.
MODELS = {
    "gpt2": ("AutoModelForCausalLM", "gpt2", GPT),
    "gpt-j": ("AutoModelForCausalLM", "gptj", GPT | {"rotary_dim": 8}),
    "neox": ("AutoModelForCausalLM", "gpt_neox", TEXT),
    "starcoder": ("AutoModelForCausalLM", "gpt_bigcode", GPT | {"n_positions": 128}),
    "llama": ("AutoModelForCausalLM", "llama", TEXT | {"num_key_value_heads": 1}),
    "gemma": ("AutoModelForCausalLM", "gemma", TEXT | {"num_key_value_heads": 1, "head_dim": 16}),
    "falcon": ("AutoModelForCausalLM", "falcon", TOKENS | LAYERS | {"new_decoder_architecture": True}),
    "roberta": ("AutoModelForMaskedLM", "roberta", TEXT | {"pad_token_id": 0, "max_position_embeddings": 130}),
    "bert": ("AutoModelForMaskedLM", "bert", TEXT),
    "t5": ("AutoModelForSeq2SeqLM", "t5", T5),
    "vit": ("AutoModel", "vit", LAYERS | {"intermediate_size": 48, "image_size": 8, "patch_size": 4}),
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ROWS = 32


def save_model(name, folder):
    model_class, model_type, config = next(entry for part, entry in MODELS.items() if part in name.lower())
    torch.manual_seed(0)
    getattr(hf, model_class).from_config(hf.AutoConfig.for_model(model_type, **config)).save_pretrained(folder)
    if model_type == "vit":
        hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
        return folder
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(SYMBOLS)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {} if model_class == "AutoModelForCausalLM" else {"pad_token": "<pad>", "mask_token": "<mask>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=CHAT_TEMPLATE, model_max_length=512, **special
    )
    if model_type == "roberta":
        tokenizer.model_max_length = 128
    tokenizer.save_pretrained(folder)
    return folder


def image(index):
    return new_image("RGB", (10, 10), (index * 7, 200 * (index % 2), 0))


def row(script, name, index):
    """The columns of the data set of that name."""
    text = f"Item {index} is red."
    if script == "run_lora_clm.py" and ("alpaca" in name or "finred" in name):
        return {"instruction": "Repeat.", "input": "red" * (index % 2), "output": text}
    return {
        "run_glue.py": {"sentence1": text, "sentence2": "It is red.", "label": index % 2, "idx": index},
        "run_image_classification.py": {"img": image(index), "label": index % 2},
        "run_qa.py": {
            "id": str(index),
            "question": "Colour?",
            "context": text,
            "answers": {"text": ["red"], "answer_start": [text.index("red")]},
        },
        "run_summarization.py": {"article": text, "highlights": "red", "id": str(index)},
        "run_translation.py": {"translation": {"en": text, "ro": "rosu", "de": "rot"}},
    }.get(script, {"text": text})


def save_data_set(script, name, config_name):
    folder, rows = Path(name), [row(script, name, index) for index in range(ROWS)]
    features = Features(img=Image(), label=ClassLabel(names=["cat", "dog"])) if "img" in rows[0] else None
    train_only = any(part in name for part in ("alpaca", "guanaco", "cifar"))
    splits = {"train": rows} if train_only else {"train": rows, "validation": rows[:4]}
    folder.mkdir(parents=True)
    for split, part in splits.items():
        Dataset.from_list(part, features).to_parquet(folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card = {"configs": [{"config_name": config_name or "default", "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


def save_data_file(script, path, count):
    Path(path).write_text("".join(json.dumps(row(script, "", index)) + "\n" for index in range(count)))


def save_images(folder):
    for index in range(ROWS):
        path = Path(folder, ["cat", "dog"][index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        image(index).save(path)


def deepspeed_config(name):
    stage = next((stage for stage in (1, 3) if f"zero{stage}" in name.replace("_", "")), 2)
    sharding = {"stage": stage, "overlap_comm": False, "contiguous_gradients": False, "reduce_scatter": False}
    if stage == 3:
        sharding |= {"reduce_scatter": True, "stage3_gather_16bit_weights_on_model_save": True}
    batch = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return batch | {
        "steps_per_print": 64,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": sharding | {"reduce_bucket_size": 10_000},
    }


FSDP_CONFIG = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_backward_prefetch": "BACKWARD_PRE",
    "fsdp_forward_prefetch": False,
    "fsdp_offload_params": False,
    "fsdp_sharding_strategy": 1,
    "fsdp_state_dict_type": "FULL_STATE_DICT",
    "fsdp_sync_module_states": True,
    "fsdp_use_orig_params": True,
    "fsdp_activation_checkpointing": False,
    "fsdp_cpu_ram_efficient_loading": True,
    "transformer_layer_cls_to_wrap": "GaudiLlamaDecoderLayer",
}
GAUDI_CONFIG = {"use_fused_adam": True, "use_fused_clip_norm": True, "use_torch_autocast": True}


def save_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
