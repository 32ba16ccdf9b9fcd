"""Show one row as the model gets it."""

from collections.abc import Sequence
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from .arguments import logger

LONGEST = 800  # characters of a stretch that is all learnt, or all not


def shortened(text: str) -> str:
    half = LONGEST // 2
    return text if len(text) <= LONGEST else f"{text[:half]} … {text[-half:]}"


def show_row(title: str, ids: Sequence[int], learnt: Sequence[bool], tokenizer: PreTrainedTokenizerBase) -> None:
    pieces, start = [], 0
    for is_learnt, stretch in groupby(learnt):
        # Some tokenizers drop the space at the start of what they decode, so each stretch is decoded in its place.
        end = start + len(list(stretch))
        before = tokenizer.decode(ids[max(0, start - 1) : start])
        text = shortened(tokenizer.decode(ids[max(0, start - 1) : end]).removeprefix(before))
        pieces.append(f"⟦{text}⟧" if is_learnt else text)
        start = end
    logger.info("%s, with the learnt part in ⟦ ⟧:\n%s", title, "".join(pieces))
