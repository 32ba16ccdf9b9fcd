"""A loss that gathers without the accelerator. It has a file of its own, since the trainer reads the whole file."""

import transformers as hf
from accelerate.utils import gather


class Gathers(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert len(gather(inputs["labels"])) == len(inputs["labels"]) * self.accelerator.num_processes
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
