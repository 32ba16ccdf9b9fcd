"""Tells the user, once each, why a shortcut is not taken."""

from ..messages import warn_rank_zero
from ..settings import BatchSettings
from .known import Foreign


class Verdicts:
    def __init__(self, settings: BatchSettings, second_model: str = "") -> None:
        """`second_model` is its name, if these are not for the trained one."""
        self.settings, self.second_model = settings, second_model
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn_rank_zero(f"For {self.second_model}: {message}" if self.second_model else message)

    def has_offered(self, option: str) -> bool:
        """Whether a line has said that insisting on it would help."""
        return not self.insists(option) and any(f"{option}=True" in message for message in self._said)

    def insists(self, option: str) -> bool:
        return bool(getattr(self.settings, option))

    def fall_back(self, option: str, reason: str, outcome: str = "is off") -> None:
        self.say(f"{option} {outcome}: {reason}.")

    def refuse(self, option: str, reason: str, outcome: str = "is off") -> None:
        """As `fall_back`, but an error if the user insisted, which is about the trained model."""
        if (asked := getattr(self.settings, option)) and not self.second_model:
            raise ValueError(f"{option}={asked} cannot be used: {reason}. Leave {option} unset.")
        self.fall_back(option, reason, outcome)

    def allows(self, option: str, foreign: list[Foreign]) -> bool:
        """Whether the shortcut may be taken although this code would see it."""
        if foreign and self.insists(option):
            self.say(f"{option} is on as asked, although {foreign[0].description}, which sees the reshaped batch.")
        elif foreign:
            self.fall_back(option, f"{foreign[0].description}, which is not known to allow it ({option}=True insists)")
        return not foreign or self.insists(option)
