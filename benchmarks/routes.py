"""One measurement of benchmarks/work.py, in this process, so that it can be profiled. Prints its result as JSON.

python benchmarks/routes.py dpo --ours
python benchmarks/routes.py positions
gaudi-spawn --world_size 2 benchmarks/routes.py reference
PYTHONPATH=tests/simulator/site python benchmarks/routes.py long-rows
"""

import argparse
import gc
import json
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import rows
import torch
import transformers as hf
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, get_peft_model
from rows import LENGTH, Example
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

LOSSES = ("plain", "own-loss", "sft", "dpo")
TIMED = (*LOSSES, "even-dpo", "flattening", "padding-free", "full-length", "fp8")
SMALL_VOCABULARY = 64
COMMON = {
    "output_dir": tempfile.gettempdir(),
    "per_device_train_batch_size": 8,
    "learning_rate": 2e-4,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
}


class OwnLoss(hf.Trainer):
    def compute_loss(self, model: nn.Module, inputs: dict[str, torch.Tensor], *_: object, **__: object) -> torch.Tensor:
        labels = inputs.pop("labels")
        return nn.functional.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class GaudiOwnLoss(GaudiTrainer):
    compute_loss = OwnLoss.compute_loss


def classes(route: str, ours: bool) -> tuple[type[hf.Trainer], type[hf.TrainingArguments]]:
    if route == "own-loss":
        return (GaudiOwnLoss, GaudiTrainingArguments) if ours else (OwnLoss, hf.TrainingArguments)
    if route not in ("sft", "dpo", "even-dpo", "padding-free"):
        return (GaudiTrainer, GaudiTrainingArguments) if ours else (hf.Trainer, hf.TrainingArguments)
    # Imported here, so that it adds nothing to the memory of the other routes.
    module = import_module("optimum_gaudi.trl" if ours else "trl")
    name = "Gaudi" * ours + ("DPO" if route.endswith("dpo") else "SFT")
    return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")


def build(
    route: str,
    ours: bool,
    model: hf.PreTrainedModel,
    tokenizer: hf.PreTrainedTokenizerBase,
    examples: list[Example],
    **settings: object,
) -> hf.Trainer:
    kind, arguments = classes(route, ours)
    settings = COMMON | {"use_cpu": True, "bf16": False} | settings
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    torch.manual_seed(0)
    if route.endswith("dpo"):
        # DPOTrainer takes only text, so the tokens go in afterwards. It must add the adapters itself: with a PEFT
        # model its reference would be a copy of them, not the base.
        text = Dataset.from_list([{"prompt": "Say", "chosen": " yes", "rejected": " no"}])
        config = arguments(**settings, max_length=LENGTH)
        trainer = kind(model, args=config, train_dataset=text, processing_class=tokenizer, peft_config=lora)
        trainer.train_dataset = Dataset.from_list((rows.pairs if route == "dpo" else rows.even_pairs)(examples))
        return trainer
    adapted = get_peft_model(model, lora)
    data = Dataset.from_list(rows.labelled(rows.full_length(examples) if route == "full-length" else examples))
    if route == "sft":
        return kind(adapted, arguments(**settings, max_length=LENGTH), train_dataset=data, processing_class=tokenizer)
    if route == "padding-free":  # compared with the plain route, so it gets that one's rows and no checkpointing
        settings |= {"activation_checkpointing": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
        config = arguments(**settings, padding_free=True, max_length=None)
        return kind(adapted, config, train_dataset=data, processing_class=tokenizer)
    if route == "fp8":
        settings["fp8"] = True
    collator = hf.DataCollatorWithFlattening() if route == "flattening" else hf.DataCollatorForSeq2Seq(tokenizer)
    return kind(adapted, arguments(**settings), collator, data)


class Stopwatch(hf.TrainerCallback):
    """CPU seconds, which other load on the machine changes less than wall time."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.marks: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.marks.append(time.process_time())

    def on_step_end(
        self, args: hf.TrainingArguments, state: hf.TrainerState, control: hf.TrainerControl, **_: object
    ) -> None:
        self.marks.append(time.process_time())
        control.should_training_stop = state.global_step >= self.steps


def timed(trainer: hf.Trainer, steps: int) -> dict[str, float | list[float]]:
    trainer.add_callback(watch := Stopwatch(steps))
    start = time.process_time()
    trainer.train()
    return {
        "seconds": time.process_time() - start,
        "start_up": watch.marks[0] - start,
        "steps": [after - before for before, after in pairwise(watch.marks)],
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


class Shapes(TorchFunctionMode):
    """The rows and widths that a weight is multiplied with. A hook on its module would turn the shortcuts off."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.seen: list[torch.Size] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[torch.Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # Probes and DPO's reference run without gradients.
        if function is nn.functional.linear and args[1] is self.weight and torch.is_grad_enabled():
            self.seen.append(args[0].shape[:-1])
        return function(*args, **(kwargs or {}))


def positions(
    loss: str, side: str, name: str, tokenizer: hf.PreTrainedTokenizerBase, examples: list[Example]
) -> dict[str, float]:
    """What a block computes in an epoch. All of the model is tiny but its hidden size, by which packing plans."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.AutoConfig.from_pretrained(name, **sizes, vocab_size=SMALL_VOCABULARY)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    small = [Example(*([token % SMALL_VOCABULARY for token in part] for part in example)) for example in examples]
    settings = {"shape_buckets": True} if side == "buckets" else {}
    trainer = build(
        loss,
        side != "stock",
        model,
        tokenizer,
        small,
        activation_checkpointing=False,
        logging_strategy="no",
        **settings,
    )
    real = int(trainer.data_collator(list(trainer.train_dataset))["attention_mask"].sum())
    if loss == "even-dpo":  # each prompt counts once
        real -= sum(map(len, trainer.train_dataset["prompt_ids"]))
    with Shapes(model.model.layers[0].mlp.down_proj.weight) as shapes:
        trainer.train()
    if len(shapes.seen) < trainer.state.global_step:  # too few would look like a good figure
        raise RuntimeError(f"Only {len(shapes.seen)} passes were seen in {trainer.state.global_step} steps.")
    return {"positions": sum(shape.numel() for shape in shapes.seen) / real, "shapes": len(set(shapes.seen))}


def device_peak(lengths: list[int], tokenizer: hf.PreTrainedTokenizerBase, **settings: bool) -> int:
    gc.collect()
    left_over = torch.hpu.memory_allocated()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=SMALL_VOCABULARY, max_position_embeddings=8192))
    tokens = [torch.randint(SMALL_VOCABULARY, (length,)).tolist() for length in lengths]
    data = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    arguments = GaudiTrainingArguments(**COMMON | settings | {"per_device_train_batch_size": len(lengths)})
    trainer = GaudiTrainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), data)
    torch.hpu.reset_peak_memory_stats()
    trainer.train()
    return torch.hpu.max_memory_allocated() - left_over


def long_rows(tokenizer: hf.PreTrainedTokenizerBase) -> dict[str, float]:
    """Peak memory with the defaults over that without shortcuts, where a mask or the next bucket costs most."""
    if not hf.utils.is_torch_hpu_available():
        raise SystemExit("long-rows needs an HPU. Put tests/simulator/site on PYTHONPATH.")
    generator = random.Random(0)
    batches = {
        "1 x 4096": [4096],
        "1 x 4200": [4200],
        "5 x 1030-1080": [generator.randint(1030, 1080) for _ in range(5)],
        "8 x 2050-2150": [generator.randint(2050, 2150) for _ in range(8)],
    }
    off = {"skip_padding": False, "chunked_loss": False, "shape_buckets": False}
    return {name: device_peak(b, tokenizer) / device_peak(b, tokenizer, **off) for name, b in batches.items()}


def reference_share(name: str, tokenizer: hf.PreTrainedTokenizerBase) -> dict[str, float]:
    """The bytes that the fullest rank holds of the automatic reference after a step, over its even share."""
    kind, arguments = classes("dpo", ours=True)
    config = arguments(**COMMON | {"use_cpu": True, "bf16": False, "fsdp": True, "max_steps": 1})
    text = Dataset.from_list([{"prompt": "Say", "chosen": " yes", "rejected": " no"}] * 16)
    trainer = kind(name, args=config, train_dataset=text, processing_class=tokenizer)
    whole = sum(weight.nbytes for weight in trainer.ref_model.parameters())
    trainer.train()
    pieces = (w.to_local() if isinstance(w, DTensor) else w for w in trainer.ref_model.parameters())
    held = trainer.accelerator.gather(torch.tensor([sum(piece.untyped_storage().nbytes() for piece in pieces)]))
    return {"ranks": len(held), "share": int(held.max()) * len(held) / whole}


def measure(options: argparse.Namespace) -> object:
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model, pad_token="<|endoftext|>")
    examples = rows.load([options.data] if options.data else [], tokenizer)
    if options.route == "long-rows":
        return long_rows(tokenizer)
    if options.route == "positions":
        sides = ("stock", "ours", "buckets")
        losses = (*LOSSES, "even-dpo")
        return {loss: {s: positions(loss, s, options.model, tokenizer, examples) for s in sides} for loss in losses}
    if options.route == "reference":
        return reference_share(options.model, tokenizer)
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return timed(build(options.route, options.ours, model, tokenizer, examples), options.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", choices=[*TIMED, "positions", "long-rows", "reference"])
    parser.add_argument("--ours", action="store_true", help="time optimum_gaudi's trainer, not the stock one")
    parser.add_argument("--data", type=Path, help="JSON Lines with instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    options.ours |= options.route == "fp8"  # stock has none
    torch.set_num_threads(1)
    disable_progress_bars()
    with redirect_stdout(sys.stderr):  # the trainers' logs, which leaves stdout to the result
        result = measure(options)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result))


if __name__ == "__main__":
    main()
