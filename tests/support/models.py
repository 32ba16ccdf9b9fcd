"""Tiny models, saved to disk so that tests get them through `from_pretrained`, and data for them."""

import copy
import tempfile

import pytest
import torch
import transformers as hf
from torch import nn

VOCABULARY = 101
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
GPT_OSS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
IMAGE_TOKEN, PATCHES = VOCABULARY, 4
TOWER = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "hidden_size": 16}
TOWER |= {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
READER = DECODER | {"model_type": "llama", "vocab_size": VOCABULARY + 1}
# LLaVA reads the tower's last layer but one, so the last layer never gets a gradient.
LLAVA = {"vision_config": TOWER, "text_config": READER, "image_token_id": IMAGE_TOKEN, "image_seq_length": PATCHES}
# Stock's evaluation cannot collect the tower's outputs.
LLAVA |= {"keys_to_ignore_at_inference": ["image_outputs", "image_hidden_states", "cache", "past_key_values"]}
# Which rows have an image. Taken in order by two ranks, three rows each, a step has images on rank 0 only, then on
# rank 1 only, then on neither, then on both.
HAS_IMAGE = [mark == "x" for mark in "x.x... ....xx ...... xxx.x." if mark != " "]
WHISPER = {"vocab_size": VOCABULARY, "d_model": 32, "num_mel_bins": 8, "init_std": 0.1}
WHISPER |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48, "max_source_positions": 10}
WHISPER |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "max_target_positions": 32}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WHISPER |= {"begin_suppress_tokens": None}

# kind: (model class, model type, config, task)
KINDS = {
    "llama": ("AutoModelForCausalLM", "llama", DECODER | {"tie_word_embeddings": True}, "causal"),
    "untied": ("AutoModelForCausalLM", "llama", DECODER, "causal"),
    "gpt2": ("AutoModelForCausalLM", "gpt2", GPT2, "causal"),
    "mixtral": ("AutoModelForCausalLM", "mixtral", DECODER | {"num_local_experts": 3}, "causal"),
    "gpt_oss": ("AutoModelForCausalLM", "gpt_oss", DECODER | GPT_OSS, "causal"),  # its experts have biases and limits
    "gemma": ("AutoModelForCausalLM", "gemma", DECODER | {"head_dim": 8}, "causal"),
    "gemma2": ("AutoModelForCausalLM", "gemma2", DECODER | {"head_dim": 8}, "causal"),
    "cohere": ("AutoModelForCausalLM", "cohere", DECODER, "causal"),
    "qwen2": ("AutoModelForCausalLM", "qwen2", DECODER, "causal"),
    "qwen3": ("AutoModelForCausalLM", "qwen3", DECODER | {"head_dim": 8}, "causal"),
    "phi3": ("AutoModelForCausalLM", "phi3", DECODER, "causal"),
    "neox": ("AutoModelForCausalLM", "gpt_neox", DECODER, "causal"),
    "bloom": ("AutoModelForCausalLM", "bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_head": 4}, "causal"),
    "bert": ("AutoModelForSequenceClassification", "bert", ENCODER | {"vocab_size": VOCABULARY}, "classify"),
    "scorer": ("AutoModelForSequenceClassification", "llama", DECODER | {"num_labels": 1}, "regress"),
    "t5": ("AutoModelForSeq2SeqLM", "t5", T5, "seq2seq"),
    "vit": ("AutoModelForImageClassification", "vit", ENCODER | {"image_size": 8, "patch_size": 4}, "image"),
    "llava": ("AutoModelForImageTextToText", "llava", LLAVA, "image-text"),
    "whisper": ("AutoModelForSpeechSeq2Seq", "whisper", WHISPER, "speech"),
    # Saved in 4 bits, so it trains with `lora=True` only. `config={"storage": torch.bfloat16}` picks the packed dtype.
    "qlora": ("AutoModelForCausalLM", "llama", DECODER, "causal"),
    "module": (None, None, None, "features"),
}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3), nn.Tanh(), nn.Linear(3, 1))
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, features, labels=None):
        logits = self.body(features)[:, 0] * self.gain
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


def _in_4_bits(model, dtype, storage):
    pytest.importorskip("bitsandbytes")
    dtypes = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": storage}
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **dtypes)
    with tempfile.TemporaryDirectory() as whole:  # only from_pretrained quantizes
        model.save_pretrained(whole)
        return type(model).from_pretrained(whole, dtype=dtype, quantization_config=config, device_map="cpu")


def save_tiny(kind, folder, dtype=torch.float32, max_shard_size="1GB", storage=torch.uint8, **changes):
    model_class, model_type, config, _ = KINDS[kind]
    if model_class:
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(config | changes))  # it edits nested dicts
        model = getattr(hf, model_class).from_config(config).to(dtype)
        if kind == "qlora":
            model = _in_4_bits(model, dtype, storage)
        model.save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)


def add_lora(model, dropout=0.0, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "lora_dropout": dropout} | settings
    return get_peft_model(model, LoraConfig(**settings))


def examples(task, count=48):
    generator = torch.Generator().manual_seed(2)

    def tokens(low, high):
        length = int(torch.randint(low, high, (), generator=generator))
        return torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()

    def with_image(text):
        return {
            "input_ids": [IMAGE_TOKEN] * PATCHES + text["input_ids"],
            "labels": [-100] * PATCHES + text["labels"],
            "pixel_values": torch.randn(3, 8, 8, generator=generator),
        }

    def one(index):
        ids = tokens(4, 20)
        label = ids[0] % 2
        text = {"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]}
        if task == "speech":
            return {"input_features": torch.randn(8, 20, generator=generator), "labels": ids}
        if task == "image-text":
            return with_image(text) if HAS_IMAGE[index % len(HAS_IMAGE)] else text
        return {
            "causal": text,
            "classify": {"input_ids": ids, "labels": label},
            "regress": {"input_ids": ids, "labels": float(label)},
            "seq2seq": {"input_ids": ids, "labels": tokens(5, 6)},
            "image": {"pixel_values": torch.randn(3, 8, 8, generator=generator), "labels": label},
            "features": {"features": torch.randn(5, generator=generator), "labels": float(label)},
        }[task]

    return [one(index) for index in range(count)]


def collate(rows, side="right", width=None):
    """Pads to `width`, or else to the longest row. Only the rows that have an image add one to the batch."""

    def pad(sequences, value):
        tensors = [torch.tensor(sequence) for sequence in sequences]
        padded = nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
        if width is None:
            return padded
        more = width - padded.shape[1]
        return nn.functional.pad(padded, (0, more) if side == "right" else (more, 0), value=value)

    batch = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        column = [row[key] for row in rows if key in row]
        if isinstance(column[0], list):
            batch[key] = pad(column, -100 if key == "labels" else 0)
        else:
            batch[key] = torch.stack([torch.as_tensor(item) for item in column])
    if "input_ids" in batch:
        batch["attention_mask"] = pad([[1] * len(row["input_ids"]) for row in rows], 0)
    return batch
