"""Rewards that need no more than a local file, and the flags that choose them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from transformers import AutoConfig
from transformers.hf_argparser import HfArg

from .read_row import Said

NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
Reward = Callable[..., list[float]]


@dataclass
class RewardArguments:
    reward_funcs: list[str] = field(
        default_factory=list,
        metadata={
            "choices": ["answer", "length"],
            "help": "answer: 1 if the row's answer is given, or else 0. length: 1 at --target_length, less elsewhere.",
        },
    )
    target_length: int | None = HfArg(default=None, help="The number of tokens that the reward `length` aims at.")
    reward_model_name_or_path: str | None = HfArg(default=None, help="A model that gives each answer a score.")

    def __post_init__(self) -> None:
        if not (self.reward_funcs or self.reward_model_name_or_path):
            raise SystemExit("No reward was given. Pass --reward_funcs or --reward_model_name_or_path.")
        if ("length" in self.reward_funcs) != (self.target_length is not None):
            raise SystemExit("--reward_funcs length and --target_length need each other. Pass both, or neither.")
        if self.target_length is not None and self.target_length < 1:
            raise SystemExit(f"--target_length {self.target_length} is too small. Pass 1 or more.")


def chosen_rewards(flags: RewardArguments, trust_remote_code: bool) -> list[Reward | str]:
    """In the order of --reward_weights: the functions as they were named, then the model."""

    def length(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [min(len(ids), flags.target_length) / max(len(ids), flags.target_length) for ids in completion_ids]

    rewards: list[Reward | str] = [{"answer": answer, "length": length}[name] for name in flags.reward_funcs]
    if name := flags.reward_model_name_or_path:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        # TRL would give any other model a random head.
        if config.num_labels != 1 or not any("Classification" in kind for kind in config.architectures or ()):
            raise SystemExit(f"--reward_model_name_or_path {name} gives no score. Pass a classifier with one label.")
        rewards.append(name)
    return rewards


def answer(completions: list[Said], answer: list[str], **_: object) -> list[float]:
    texts = [said if isinstance(said, str) else said[-1].get("content") or "" for said in completions]
    return [float(gives_answer(text, right)) for text, right in zip(texts, answer, strict=True)]


def gives_answer(text: str, right: str) -> bool:
    """A number must be the last in the text. Other answers may stand anywhere, as whole words in any letter case."""
    right = right.rpartition("####")[2].strip().removesuffix(".")  # GSM8K puts its result after the working
    if NUMBER.fullmatch(right):
        given = NUMBER.findall(text)
        return bool(given) and Decimal(given[-1].replace(",", "")) == Decimal(right.replace(",", ""))
    words = r"\s+".join(map(re.escape, right.split()))
    return bool(words and re.search(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE))
