"""One short job for each of TRL's trainers, which TRL's own class (the oracle) and ours can both run."""

import os
import random
import tempfile
from dataclasses import replace

import datasets
import pytest
import torch
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from ..layouts.script import weight_differences
from ..support.models import VOCABULARY
from ..support.runs import DEFAULTS
from ..trainer.compare import one_process, outcome

trl = pytest.importorskip("trl")
TRAINERS = ("SFT", "DPO", "KTO", "Reward", "GRPO")
BATCH, GROUP = 4, 2
_TIMES = ("runtime", "second", "step_time", "(GB)", "flos", "graph_compilations", "cpu_fallbacks", "imbalance")
_TIMES += ("mfu", "_share")  # the account is of one call of train


def tokenizer():
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(VOCABULARY)}, unk_token="<3>"))
    words.pre_tokenizer = pre_tokenizers.Split(">", "merged_with_previous")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<0>", eos_token="<2>", model_input_names=["input_ids", "attention_mask"]
    )


def _text(generator, shortest, longest):
    return "".join(f"<{generator.randrange(4, VOCABULARY)}>" for _ in range(generator.randint(shortest, longest)))


def rows(name, count=12):
    generator, made = random.Random(0), []
    for index in range(count):
        prompt, first, second = _text(generator, 8, 24), _text(generator, 2, 16), _text(generator, 2, 16)
        rest = {
            "SFT": {"completion": first},
            "KTO": {"completion": first, "label": index % 3 > 0},
            "GRPO": {},
        }.get(name, {"chosen": first, "rejected": second})
        made.append({"prompt": prompt} | rest)
    return datasets.Dataset.from_list(made)


def fixed_roll_out(prompts, trainer):
    """Completions that depend on the prompt, its place in the group and the step, whichever rank asks."""
    first, encode = trainer.accelerator.process_index * len(prompts), trainer.processing_class.encode
    seeds = (f"{prompt} {(first + at) % GROUP} {trainer.state.global_step}" for at, prompt in enumerate(prompts))
    completions = [encode(_text(random.Random(seed), 2, 9) + "<2>") for seed in seeds]
    return {"prompt_ids": [*map(encode, prompts)], "completion_ids": completions, "logprobs": None}


def first_token(completion_ids, **_):
    return [tokens[0] / VOCABULARY for tokens in completion_ids]


def classes(name, stock):
    import optimum_gaudi.trl

    module, prefix = (trl, "") if stock else (optimum_gaudi.trl, "Gaudi")
    return getattr(module, f"{prefix}{name}Trainer"), getattr(module, f"{prefix}{name}Config")


def arguments(job, name, stock=False):
    sharing = job.args.get("tensor_parallel_size", 1) * job.args.get("context_parallel_size", 1)
    size = BATCH * sharing // int(os.environ.get("WORLD_SIZE", 1))
    settings = DEFAULTS | {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "bf16": False}
    settings |= {"report_to": "none"} | ({"use_cpu": True} if stock else {"torch_compile": False})
    if name == "GRPO":
        settings |= {"num_generations": GROUP, "max_completion_length": 10, "beta": 0.1}
    settings |= job.args
    return classes(name, stock)[1](settings.pop("output_dir", None) or tempfile.mkdtemp(), **settings)


def build(job, name, stock=False, model=None, length=12, args=None, trainer_class=None, **keywords):
    """`model` may be a function of the job, since ranks must build their arguments before they load."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    datasets.disable_progress_bars()
    args = args or arguments(job, name, stock)
    given = {"train_dataset": rows(name, length), "eval_dataset": rows(name, 6), "processing_class": tokenizer()}
    if job.lora:
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        targets = {"target_modules": ["q_proj", "down_proj"]}
        given["peft_config"] = LoraConfig(task_type=task, **targets | ({} if job.lora is True else job.lora))
    if name == "GRPO":
        given |= {"reward_funcs": first_token, "rollout_func": fixed_roll_out}
    model = model(job, stock) if callable(model) else model or replace(job, lora=False).model(stock)
    torch.manual_seed(0)
    return (trainer_class or classes(name, stock)[0])(model, args=args, **given | keywords)


def run(job, name, stock=False, resume=None, **keywords):
    """The log, and on rank 0 the saved weights."""
    return outcome(build(job, name, stock, **keywords), resume)


_oracles = {}


def oracle(job, name, **keywords):
    if (key := repr((job, name, keywords))) not in _oracles:
        _oracles[key] = one_process(run, job, name, **keywords)
    return _oracles[key]


def job_for(job, name, lora=False, **args):
    return job("scorer" if name == "Reward" else "untied", lora, **args)


def numbers(log, ignored=()):
    kept = ({k: v for k, v in entry.items() if not any(part in k for part in (*_TIMES, *ignored))} for entry in log)
    return [{key: float(value) for key, value in entry.items() if value is not None} for entry in kept]


def assert_same(results, expected, ignored=(), tolerance=1e-4):
    """Every number that TRL logs, on every rank, and the weights."""
    log, weights = numbers(expected[0], ignored), expected[1]
    assert any(entry.get("grad_norm") for entry in log)
    # At the first step the model is its reference, so a margin's sign is rounding alone, under stock too.
    log[0].pop("rewards/accuracies", None)
    for result in results:
        ours = [{key: own[key] for key in theirs} for own, theirs in zip(numbers(result[0]), log, strict=True)]
        torch.testing.assert_close(ours, log, rtol=10 * tolerance, atol=tolerance)
    assert weights
    for ours, theirs in zip(results[0][1], weights, strict=True):
        assert not [*weight_differences(ours, theirs, "the weights", tolerance)]


def assert_resumes_exactly(on_layout, layout, job, name, folder, step=2, ignored=(), **keywords):
    """Returns the unbroken run's log."""
    unbroken = on_layout(layout, run, job.saving(folder / "a", save_steps=step), name, **keywords)[0]
    checkpoint = str(folder / "a" / f"checkpoint-{step}")
    resumed = on_layout(layout, run, job.but(output_dir=str(folder / "b")), name, resume=checkpoint, **keywords)[0]
    assert numbers(resumed[0], ["train_loss", *ignored]) == numbers(unbroken[0], ["train_loss", *ignored])
    assert unbroken[1]
    torch.testing.assert_close(resumed[1], unbroken[1], rtol=0, atol=0)
    return numbers(unbroken[0])
