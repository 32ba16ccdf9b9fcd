"""Tiny models, saved to disk so that tests get them through `from_pretrained`, and data for them."""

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

# kind: (model class, model type, config, task)
KINDS = {
    "llama": ("AutoModelForCausalLM", "llama", DECODER | {"tie_word_embeddings": True}, "causal"),
    "untied": ("AutoModelForCausalLM", "llama", DECODER, "causal"),
    "gpt2": ("AutoModelForCausalLM", "gpt2", GPT2, "causal"),
    "mixtral": ("AutoModelForCausalLM", "mixtral", DECODER | {"num_local_experts": 3}, "causal"),
    "gemma": ("AutoModelForCausalLM", "gemma", DECODER | {"head_dim": 8}, "causal"),
    "qwen3": ("AutoModelForCausalLM", "qwen3", DECODER | {"head_dim": 8}, "causal"),
    "phi3": ("AutoModelForCausalLM", "phi3", DECODER, "causal"),
    "neox": ("AutoModelForCausalLM", "gpt_neox", DECODER, "causal"),
    "bloom": ("AutoModelForCausalLM", "bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_head": 4}, "causal"),
    "bert": ("AutoModelForSequenceClassification", "bert", ENCODER | {"vocab_size": VOCABULARY}, "classify"),
    "scorer": ("AutoModelForSequenceClassification", "llama", DECODER | {"num_labels": 1}, "regress"),
    "t5": ("AutoModelForSeq2SeqLM", "t5", T5, "seq2seq"),
    "vit": ("AutoModelForImageClassification", "vit", ENCODER | {"image_size": 8, "patch_size": 4}, "image"),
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


def save_tiny(kind, folder, dtype=torch.float32, max_shard_size="1GB", **changes):
    model_class, model_type, config, _ = KINDS[kind]
    if model_class:
        torch.manual_seed(0)
        model = getattr(hf, model_class).from_config(hf.AutoConfig.for_model(model_type, **config | changes))
        model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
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

    def one():
        ids = tokens(4, 20)
        label = ids[0] % 2
        return {
            "causal": {"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]},
            "classify": {"input_ids": ids, "labels": label},
            "regress": {"input_ids": ids, "labels": float(label)},
            "seq2seq": {"input_ids": ids, "labels": tokens(5, 6)},
            "image": {"pixel_values": torch.randn(3, 8, 8, generator=generator), "labels": label},
            "features": {"features": torch.randn(5, generator=generator), "labels": float(label)},
        }[task]

    return [one() for _ in range(count)]


def collate(rows, side="right"):
    def pad(sequences, value):
        tensors = [torch.tensor(sequence) for sequence in sequences]
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    batch = {}
    for key, value in rows[0].items():
        column = [row[key] for row in rows]
        if isinstance(value, list):
            batch[key] = pad(column, -100 if key == "labels" else 0)
        else:
            batch[key] = torch.stack([torch.as_tensor(item) for item in column])
    if "input_ids" in batch:
        batch["attention_mask"] = pad([[1] * len(row["input_ids"]) for row in rows], 0)
    return batch
