"""Settings given as a dict, JSON text or a JSON file."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..messages import did_you_mean

_MAX_BYTES, _MAX_DEPTH = 1 << 20, 32
_TOO_DEEP = object()


def read_settings(source: object, option: str) -> dict[str, Any]:
    """A fresh dict with the settings that the argument `option` holds or points to."""
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"{option}={source!r} holds no settings. Pass a dict or the path of a JSON file.")
    inline = isinstance(source, str) and source.lstrip().startswith("{")
    label = "the text" if inline else f"'{source}'"
    try:
        settings = json.loads(str(source) if inline else _read_small_file(source, option))
    except RecursionError:
        settings = _TOO_DEEP
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{option}: {label} is not valid JSON ({error}). Mend it at that place.") from error
    if settings is _TOO_DEEP or _deeper_than(settings, _MAX_DEPTH):
        raise ValueError(f"{option}: {label} is nested over {_MAX_DEPTH} levels deep, as no config is. Check it.")
    if not isinstance(settings, dict):
        raise ValueError(f"{option}: {label} holds a {type(settings).__name__}. It must hold one JSON object.")
    return settings


def _read_small_file(path: str | os.PathLike[str], option: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{option}: cannot read '{path}' ({error.strerror}). Check the path.") from error
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{option}: '{path}' is over 1 MiB, as no config is. Check the path.")
    return content


def _deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(item, levels - 1) for item in inner)


def refuse_unknown(settings: Mapping[str, object], known: Collection[str], option: str) -> None:
    for key in settings:
        if key not in known:
            cure = did_you_mean(str(key), known) or f"The settings are: {', '.join(sorted(known))}."
            raise ValueError(f"{option} has no setting '{key}'. {cure}")


def as_bool(value: object, option: str) -> bool:
    text = str(value).lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(f"{option}={value!r} is not a switch. Use true or false.")
    return text in ("true", "1", "yes")


def require_count(value: object, option: str, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{option}={value!r} is out of range. Use a whole number, {minimum} or more.")


def require_choice(value: object, option: str, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{option}={value!r} is not supported. Use one of: {', '.join(map(str, choices))}.")
