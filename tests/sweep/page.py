"""The sweep's results as docs/architectures.md."""

import torch
import transformers as hf

from .checks import BATCHES, faults
from .tiny import WINDOW

_SHORTCUTS = {"skip_padding": "defaults", "chunked_loss": "defaults", "shape_buckets": "buckets"}
_CONTEXT = "context_parallel_size"
_WIDTHS = " and ".join(map(str, sorted({max(lengths) for lengths, _ in BATCHES})))
_INTRODUCTION = f"""# Architectures

`make sweep` writes this page. It builds a tiny model with random weights for each causal-LM type in transformers \
{hf.__version__}, and trains it in fp32 on the CPU with torch {torch.__version__}. Nothing here ran on a Gaudi card.

- **Same as stock.** With default arguments, the loss is within 1e-5 of stock `Trainer`'s and each gradient within \
1e-3, both relative. The batches are padded left and right, have unlabelled prompts, and are {_WIDTHS} wide; sliding \
windows and the like are cut to {WINDOW}. A second run adds the automatic shape buckets that a Gaudi gets.
- **A loss that reads the logits.** Both runs are repeated with a `Trainer` subclass whose `compute_loss` takes \
cross-entropy and a z-loss from the logits, against the same subclass without the mixin.
- **FP8.** Two steps with emulated `fp8=True` stay finite.
- **FSDP.** Two ranks that load with `optimum_gaudi.from_pretrained` get stock's loss and gradient norm.
- **Context parallelism.** Two ranks that share each row get stock's loss and each gradient, or the trainer refuses \
the model at the start, with the reason given here.

To check a few types again, run `python -m tests.sweep.run llama gpt2`. The others keep their results in `out/sweep`.
"""
_LEGEND = """A shortcut that is off costs speed and never changes the result. The verdicts are for these configs, \
with dropout set to 0; the trainer probes your own model at start-up and prints its verdict. A batch wider than the \
model's sliding window or chunk is not packed. Where attention keeps only its best keys, or LongRoPE changes \
its frequencies, rows are padded no further than that length. The FP8 share is of the tiny model's matrix weights, \
so a full-size model's differs. \
Numbers in brackets point to the [reasons](#reasons)."""


def _verdict(result, shortcut, check=None):
    verdicts = result[check or _SHORTCUTS[shortcut]].get("verdicts", {})
    verdict = verdicts.get(shortcut, "the trainer does not take it for a causal language model")
    return verdict.partition(" (the model raised")[0]


def _cuts_rows(result):
    return _verdict(result, _CONTEXT, "context") == "on" and "context" not in faults(result)


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _counts(total, trained):
    def passing(*checks):
        return sum(not faults(result).keys() & set(checks) for result in trained)

    rows = [
        ("Types in transformers", total),
        ("Built, and trained by stock `Trainer`", len(trained)),
        ("Same loss and gradients as stock", passing("defaults", "buckets")),
        *((f"Get `{name}`", sum(_verdict(result, name) == "on" for result in trained)) for name in _SHORTCUTS),
        ("Same as stock with a loss that reads the logits", passing("own_loss")),
        (
            "Get `skip_padding` with that loss",
            sum(_verdict(result, "skip_padding", "own_loss") == "on" for result in trained),
        ),
        ("Train with FP8", passing("fp8")),
        ("Train with FSDP", passing("fsdp")),
        (f"Same as stock with `{_CONTEXT}`", sum(_cuts_rows(result) for result in trained)),
    ]
    return _table(("", "Types"), rows)


def render(results):
    trained = {name: result for name, result in results.items() if "skipped" not in result}
    reasons, rows, skipped = {}, [], {}

    def note(word, reason):
        return f"{word} ({reasons.setdefault(reason, len(reasons) + 1)})"

    for name, result in trained.items():
        failed, cells = {check: note("**fails**", fault) for check, fault in faults(result).items()}, []
        for shortcut, check in _SHORTCUTS.items():
            verdict = _verdict(result, shortcut)
            word = "rows only" if "longer rows change" in verdict else "no"
            cells.append(failed.get(check) or ("yes" if verdict == "on" else note(word, verdict)))
        fp8 = failed.get("fp8") or f"{result['fp8']['share']:.0%}"
        cut = failed.get("context") or (
            "yes" if _cuts_rows(result) else note("no", _verdict(result, _CONTEXT, "context"))
        )
        rows.append((name, *cells, failed.get("own_loss", "yes"), fp8, failed.get("fsdp", "yes"), cut))
    for name in sorted(results.keys() - trained.keys()):
        skipped.setdefault(results[name]["skipped"].replace("|", "/"), []).append(name)
    sections = (
        _INTRODUCTION,
        _counts(len(results), list(trained.values())),
        "## Each type",
        _LEGEND,
        _table(
            ("Type", *(f"`{name}`" for name in _SHORTCUTS), "Own loss", "FP8 share", "FSDP", "Context parallelism"),
            rows,
        ),
        "## Reasons",
        "\n".join(f"{number}. {text[0].upper()}{text[1:].rstrip('.')}." for text, number in reasons.items()),
        "## Not compared",
        _table(("Types", "Why"), [(", ".join(names), reason) for reason, names in skipped.items()]),
    )
    return "\n\n".join(section.strip() for section in sections) + "\n"
