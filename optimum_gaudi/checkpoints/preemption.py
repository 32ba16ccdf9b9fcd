"""`enable_jit_checkpoint` for several ranks: after SIGTERM they all save the same, finished step."""

import signal
from typing import Any

from transformers import TrainerCallback

from .. import ranks


class Preemption(TrainerCallback):
    signalled = due = False
    _earlier_handler: Any = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.signalled = self.due = False
        self._earlier_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.due = any(ranks.exchange(self.signalled))
        if self.due:
            control.should_save, control.should_evaluate = True, False

    def restore_handler(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
