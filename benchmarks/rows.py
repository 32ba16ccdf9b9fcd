"""The rows that the benchmark trains on: the user's instructions, or made-up ones with lengths like real ones."""

import json
import random
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

LENGTH, IGNORED = 512, -100
SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "data" / "train.jsonl"
# Mean and deviation of the logarithm of the lengths in tokens, fitted to Self-Instruct's 175 seed tasks.
PROMPTS, ANSWERS = (3.85, 0.72), (3.37, 1.39)
# Only four batches are timed, and draws differ much. This one pads and labels as those tasks do, there and overall.
SEED = 2965
Rows = list[dict[str, list[int]]]


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


def read(path: Path, tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    examples = []
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        given = f"### Input:\n{record['input']}\n\n" if record.get("input") else ""
        prompt = tokenizer(f"### Instruction:\n{record['instruction']}\n\n{given}### Response:\n").input_ids
        examples.append(Example(prompt, [*tokenizer(record["output"]).input_ids, tokenizer.eos_token_id]))
    random.Random(0).shuffle(examples)
    return examples


def made_up(tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    text = cycle(token for prompt, answer in read(SAMPLE, tokenizer) for token in prompt + answer)
    generator = random.Random(SEED)

    def tokens(mean: float, deviation: float) -> list[int]:
        return list(islice(text, max(2, round(generator.lognormvariate(mean, deviation)))))

    return [Example(tokens(*PROMPTS), tokens(*ANSWERS)) for _ in range(175)]


def load(paths: list[Path], tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    return [example for path in paths for example in read(path, tokenizer)] if paths else made_up(tokenizer)


def labelled(examples: list[Example]) -> Rows:
    return [
        {"input_ids": (prompt + answer)[:LENGTH], "labels": ([IGNORED] * len(prompt) + answer)[:LENGTH]}
        for prompt, answer in examples
    ]


def pairs(examples: list[Example]) -> Rows:
    """As DPOTrainer tokenizes them. It drops a prompt that leaves no room for an answer, and its collator cuts."""
    return [
        {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": examples[index - 1].answer}
        for index, (prompt, answer) in enumerate(examples)
        if len(prompt) < LENGTH
    ]


def even_pairs(examples: list[Example]) -> Rows:
    """Prompts of 64 to 128 tokens, each with two answers whose lengths are within a quarter of its own."""
    text, generator = cycle(token for prompt, answer in examples for token in prompt + answer), random.Random(0)

    def pair(length: int) -> dict[str, list[int]]:
        chosen, rejected = (round(length * generator.uniform(0.75, 1.25)) for _ in range(2))
        lengths = {"prompt_ids": length, "chosen_ids": chosen, "rejected_ids": rejected}
        return {name: list(islice(text, size)) for name, size in lengths.items()}

    return [pair(generator.randint(64, 128)) for _ in examples]


def full_length(examples: list[Example]) -> list[Example]:
    """Rows that leave nothing to skip."""
    text = cycle(token for prompt, answer in examples for token in prompt + answer)
    return [Example([], list(islice(text, LENGTH))) for _ in range(175)]
