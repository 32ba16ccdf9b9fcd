"""Train a model on rewards for its own answers, by TRL's GRPOTrainer, in full or with --use_peft.

gaudi-spawn --world_size 2 examples/run_grpo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --train_file examples/data/train.jsonl --reward_funcs length --target_length 8 --max_completion_length 24 \\
    --use_peft --learning_rate 1e-3 --do_train --output_dir out

The data is prompts, with or without answers, in a format from docs/data-files.md. Add rewards in common/rewards.py.
"""

from common.arguments import ModelArguments, parse_arguments
from common.data import load_splits
from common.models import load_tokenizer
from common.rewards import RewardArguments, chosen_rewards
from common.run import train_and_evaluate
from common.trl_preview import show_prompt
from common.trl_prompts import prompt_rows
from common.trl_setup import ChatDataArguments, OptionalLora, Source, load_policy

from optimum_gaudi.trl import GaudiGRPOConfig, GaudiGRPOTrainer


def main(argv: list[str] | None = None) -> None:
    groups = Source, ChatDataArguments, RewardArguments, OptionalLora
    named, data, reward, lora, args = parse_arguments(*groups, training=GaudiGRPOConfig, argv=argv)
    source = ModelArguments(named.model_name_or_path, trust_remote_code=args.trust_remote_code)
    rewards, answers = chosen_rewards(reward, args.trust_remote_code), "answer" in reward.reward_funcs

    # The data comes first, so that a bad file stops the run before a large model loads.
    tokenizer = load_tokenizer(source)
    with args.main_process_first(desc="reading the data"):
        found = load_splits(data, args, numbered=True, pack=True)
        splits = {name: prompt_rows(rows, name, tokenizer, data.chat_prompt, answers) for name, rows in found.items()}

    model, peft_config = load_policy(source, lora, args)
    trainer = GaudiGRPOTrainer(
        model=model,
        reward_funcs=rewards,
        args=args,
        train_dataset=splits.get("train", splits.get("validation")),  # TRL wants one even if it only evaluates
        eval_dataset=splits.get("validation"),
        processing_class=tokenizer,
        peft_config=peft_config,
    )
    show_prompt(trainer)
    train_and_evaluate(trainer)


if __name__ == "__main__":
    main()
