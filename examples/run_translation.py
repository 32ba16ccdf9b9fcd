"""Fine-tune an encoder-decoder model to translate, and report BLEU.

python examples/run_translation.py --model_name_or_path google-t5/t5-small --source_lang en --target_lang ro \\
    --source_prefix "translate English to Romanian: " --train_file train.jsonl --do_train --output_dir out

A row is {"translation": {"en": "...", "ro": "..."}}, or has one column per language.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from common.arguments import ModelArguments, logger, parse_arguments
from common.data import find_column
from common.models import load_tokenizer
from common.seq2seq import PairReader, Seq2SeqDataArguments, Task, fine_tune
from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from transformers.hf_argparser import HfArg

from optimum_gaudi import GaudiSeq2SeqTrainingArguments


@dataclass(kw_only=True)
class TranslationArguments(Seq2SeqDataArguments):
    source_lang: str = HfArg(help="The language to translate from: en, or a multilingual model's code such as en_XX.")
    target_lang: str = HfArg(help="The language to translate into.")
    forced_bos_token: str | None = HfArg(default=None, help="The token that starts each translation, such as ro_RO.")

    def __post_init__(self) -> None:
        # optimum-habana's documented command for local files names a data set as well.
        if self.dataset_name and self.train_file:
            logger.warning("--dataset_name %s is not used: the data comes from --train_file.", self.dataset_name)
            self.dataset_name = self.dataset_config_name = None
        super().__post_init__()

    def pair_reader(self, rows: Dataset) -> PairReader:
        nested = find_column(rows, "translation", required=False)
        if nested and not isinstance(rows[0][nested], dict):
            nested = None
        table = Dataset.from_list([rows[0][nested]]) if nested else rows
        languages = [
            find_column(table, code, required=False) or find_column(table, code.partition("_")[0])
            for code in (self.source_lang, self.target_lang)
        ]
        if nested:
            return lambda row: tuple((row[nested] or {}).get(language) for language in languages)
        return itemgetter(*languages)


def token_id(tokenizer: PreTrainedTokenizerBase, token: str | None) -> int | None:
    if token is not None and token not in tokenizer.get_vocab():
        raise SystemExit(f"--forced_bos_token {token} is not in the vocabulary. Pass the target language's token.")
    return None if token is None else tokenizer.convert_tokens_to_ids(token)


def bleu(metric: Any, predictions: list[str], references: list[str]) -> dict[str, float]:
    return {"bleu": metric.compute(predictions=predictions, references=[[text] for text in references])["score"]}


def main(argv: list[str] | None = None) -> None:
    source, data, args = parse_arguments(
        ModelArguments, TranslationArguments, training=GaudiSeq2SeqTrainingArguments, argv=argv
    )
    tokenizer = load_tokenizer(source)
    if hasattr(tokenizer, "src_lang"):  # a multilingual tokenizer marks each text with its language
        tokenizer.src_lang, tokenizer.tgt_lang = data.source_lang, data.target_lang
    task = Task(data.pair_reader, "sacrebleu", bleu, token_id(tokenizer, data.forced_bos_token))
    fine_tune(task, tokenizer, source, data, args)


if __name__ == "__main__":
    main()
