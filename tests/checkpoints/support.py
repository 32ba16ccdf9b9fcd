"""What the tests of saving and resuming share."""

from pathlib import Path

import torch
import transformers as hf


class At(hf.TrainerCallback):
    """Calls `action(folder, **what_stock_passes)` at an event of some steps, with that step's checkpoint folder."""

    def __init__(self, event, action, *steps):
        def call(args, state, control, **given):
            if not steps or state.global_step in steps:
                action(Path(args.output_dir, f"checkpoint-{state.global_step}"), control=control, **given)

        setattr(self, event, call)


class Crash(Exception):
    pass


def crash(*_, **__):
    raise Crash


def weights(trainer):
    return {name: weight.detach().cpu() for name, weight in trainer.model.named_parameters()}


def assert_same_weights(ours, theirs, tolerance=0):
    torch.testing.assert_close(weights(ours), weights(theirs), atol=tolerance, rtol=0)


def trained(run, resume=None, **keywords):
    trainer = run.trainer(**keywords)
    trainer.train(resume)
    return trainer


def zero_a_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(4096, path.stat().st_size // 2)))
