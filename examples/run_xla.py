"""Fine-tune a causal language model with LoRA under FSDPv2 or 2D sharding on XLA devices, in one process.

PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1 python examples/run_xla.py HuggingFaceTB/SmolLM2-135M 2

This has run on XLA's CPU device, not on a TPU.
"""

import argparse
import json
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, from_pretrained, get_fsdp_training_args


def main(name: str, tensor_parallel_size: int, output_dir: str) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    records = map(json.loads, (Path(__file__).parent / "data/train.jsonl").read_text(encoding="utf-8").splitlines())
    texts = [tokenizer.encode(f"{record['instruction']}\n{record['output']}") for record in records]

    model = from_pretrained(AutoModelForCausalLM, name)  # in bf16
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    args = GaudiTrainingArguments(
        output_dir,
        per_device_train_batch_size=8,  # under SPMD, the batch of all the devices together
        num_train_epochs=1,
        learning_rate=1e-3,
        save_strategy="no",
        tensor_parallel_size=tensor_parallel_size,
        **get_fsdp_training_args(model),
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
    trainer = GaudiTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), data)
    loss = trainer.train().training_loss
    trainer.save_model()
    return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a model on the Hub, or a local folder")
    parser.add_argument("tensor_parallel_size", nargs="?", type=int, default=1)
    parser.add_argument("output_dir", nargs="?", default="out/xla")
    main(**vars(parser.parse_args()))
