"""Notices a job in which no rank gets any further."""

import time

from .connections import Monitors
from .monitor import WHERE

DEFAULT_SECONDS = 1200  # Below stock's `ddp_timeout`, whose error would not say where the ranks stand.
SLOW_FACTOR = 6
_SECONDS_FOR_STACKS = 5
_LONGEST_TICK = 1


class Watchdog:
    """With `seconds` of 0, it never barks."""

    def __init__(self, monitors: Monitors, seconds: float) -> None:
        self.monitors, self.seconds, self.barked = monitors, seconds, False
        self._clock, self._checked_at = 0.0, time.monotonic()
        self._heard: dict[int, tuple[int, float]] = {}  # for each rank, its signs of life and when the latest came

    def check(self) -> bool:
        """Whether the job hangs. One rank that gets further is enough, since the others may be waiting for it."""
        # While the launcher is suspended, the ranks may be too. That time does not count.
        now = time.monotonic()
        self._clock, self._checked_at = self._clock + min(now - self._checked_at, _LONGEST_TICK), now
        running = list(self.monitors.running)
        for rank in running:
            if self._heard.get(rank, (-1,))[0] != (count := self.monitors.signs_of_life[rank]):
                self._heard[rank] = count, self._clock
        latest = max((at for _, at in self._heard.values()), default=0)
        deadlines = [self._heard[rank][1] + self._limit(rank) for rank in running]
        self.barked = self.seconds > 0 and self._clock > max(deadlines, default=latest + self.seconds * SLOW_FACTOR)
        return self.barked

    def _limit(self, rank: int) -> float:
        progress = self.monitors.progress.get(rank, {})
        return self.seconds * (1 if progress.get("doing") and not progress.get("slow") else SLOW_FACTOR)

    def describe(self) -> str:
        """Asks each rank where it stands."""
        monitors, deadline = self.monitors, time.monotonic() + _SECONDS_FOR_STACKS
        running = sorted(monitors.running)
        monitors.send_once(WHERE)
        while any(rank not in monitors.stacks for rank in running) and time.monotonic() < deadline:
            time.sleep(0.05)
        lines = ["the job hangs."]
        for rank in running:
            doing = monitors.progress.get(rank, {}).get("doing") or "the script's own code"
            lines.append(f"Rank {rank} has been in {doing} for {self._clock - self._heard[rank][1]:.0f} s:")
            lines.append(monitors.stacks.get(rank) or "It does not answer. Its host may be down.")
        return "\n".join([*lines, f"Ending the ranks. If they needed more time, raise --hang_timeout {self.seconds}."])
