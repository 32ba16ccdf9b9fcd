"""Finds the rows of a batch that begin with the same tokens, such as a prompt's answers, to compute those once."""

from itertools import pairwise

import torch

from .packing import Example, Planner

_SHORTEST = 4  # nearly all rows begin with the same token or two


def join_prefixes(examples: list[Example], tokens: torch.Tensor, planner: Planner) -> list[Example]:
    """The examples, some as followers of others, in the groups that cost least. They must have no padding inside."""

    def content(example: Example) -> tuple[int, list[int]]:
        return example.start, tokens[example.row, example.start : example.start + example.length].tolist()

    ordered = sorted(examples, key=content)  # so those that share most are neighbours
    shared = [0, *(_common(first, second, tokens) for first, second in pairwise(ordered))]
    # For each number of examples, the least cost, and where its last group begins.
    best = [(0.0, 0)]
    for end in range(1, len(ordered) + 1):
        options: list[tuple[float, int]] = []
        length, total = ordered[end - 1].length, 0
        for first in reversed(range(end)):
            total += ordered[first].length
            size = total - (end - first - 1) * length
            if options and size > planner.window:
                break
            options.append((best[first][0] + size * (planner.attention_width + size), first))
            if (length := min(length, shared[first])) < _SHORTEST:
                break
        best.append(min(options))
    groups, end = [], len(ordered)
    while end:
        first = best[end][1]
        length = min(shared[first + 1 : end], default=0)
        groups.append(ordered[first]._replace(shared=length, followers=tuple(ordered[first + 1 : end])))
        end = first
    return groups


def _common(first: Example, second: Example, tokens: torch.Tensor) -> int:
    """The same tokens in other columns may have other positions, so they do not count."""
    if first.start != second.start:
        return 0
    span = slice(first.start, first.start + min(first.length, second.length))
    return int((tokens[first.row, span] == tokens[second.row, span]).cumprod(0).sum())
