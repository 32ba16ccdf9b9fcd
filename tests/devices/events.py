"""What the simulated HPU records of a run."""

from contextlib import ExitStack

import transformers as hf


class Steps(hf.TrainerCallback):
    """Records the device's events from the start of step `first`."""

    def __init__(self, first):
        self.first, self.stack, self.events = first, ExitStack(), []

    def on_step_begin(self, args, state, control, **_):
        import hpusim

        if state.global_step + 1 == self.first:
            self.events = self.stack.enter_context(hpusim.record())

    def on_epoch_end(self, *args, **_):
        self.stack.close()


def recorded(job, first=1, **keywords):
    steps = Steps(first)
    trainer = job.trainer(callbacks=[steps], **keywords)
    with steps.stack:
        trainer.train()
    return steps.events


def calls(events, op):
    return [event.details for event in events if event.kind == "vendor" and event.op == op]


def syncs(job):
    # Step 1 measures FP8 scales, and in step 2 DDP sorts its buckets.
    return [tuple(event[:3]) for event in recorded(job.but(logging_strategy="no"), first=3) if event.kind == "sync"]
