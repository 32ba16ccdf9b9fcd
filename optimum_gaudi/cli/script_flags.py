"""What the launcher reads from the script's own arguments. It never changes them."""

import re
from collections.abc import Sequence
from itertools import zip_longest

_TRUE = ("true", "t", "yes", "y", "1")
_STILL_QUOTED = re.compile(r"""(?:--[\w-]+=)?("[^"]*"|'[^']*')""")


def switch(script_argv: Sequence[str], name: str) -> bool | None:
    """A boolean flag as HfArgumentParser reads it, or None if it is absent."""
    value = None
    for word, following in zip_longest(script_argv[1:], script_argv[2:], fillvalue="-"):
        flag, equals, attached = word.partition("=")
        if flag in (f"--{name}", f"--{name.replace('_', '-')}"):
            value = attached if equals else "true" if following.startswith("-") else following
    return None if value is None else value.lower() in _TRUE


def runs_on_cpu(script_argv: Sequence[str]) -> bool:
    return bool(switch(script_argv, "use_cpu")) or switch(script_argv, "use_habana") is False


def quoted_twice(script_argv: Sequence[str]) -> list[str]:
    """Values that still have their quotes, as those written for a launcher that runs a second shell do."""
    return [match[1] for word in script_argv[1:] if (match := _STILL_QUOTED.fullmatch(word))]
