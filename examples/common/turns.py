"""Bring OpenAI's and ShareGPT's turns and tools into the one form that chat templates expect."""

import json
import re
from typing import NotRequired, TypedDict, cast

from .cells import is_blank
from .data import BadRow

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
KEYS = {"from": "role", "value": "content"}
WEIGHTS = ("weight", "train", "training", "loss")  # OpenAI's name, and those of Axolotl and ms-swift
# OLMo 3 has its calls and tools as text in a turn, in a syntax of its own. They go to the template as they are.
WRITTEN_CALLS, WRITTEN_TOOLS = "function_calls", "functions"
TOOL_KEYS = ("tool_calls", "function_call", WRITTEN_CALLS, WRITTEN_TOOLS)
NAMED_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


class Function(TypedDict):
    name: str
    arguments: object


class Call(TypedDict):
    type: str
    function: Function


class Turn(TypedDict):
    """Other keys, such as `reasoning_content` and `tool_call_id`, reach the template as they are."""

    role: str
    content: str
    weight: NotRequired[int]
    tool_calls: NotRequired[list[Call]]


def from_json(cell: object, what: str) -> object:
    """A value that may be given as JSON text, as in a CSV file."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError as error:
        raise BadRow(f"{cell!r:.80} is not {what}, nor valid JSON. Write it as JSON.") from error


def is_written_turns(cell: object) -> bool:
    """Whether it is text that spells out turns, as a cell of a CSV file must."""
    return isinstance(cell, str) and cell.lstrip("[ \n").startswith("{") and bool(NAMED_ROLE.search(cell))


def read_turns(cell: object) -> list[Turn]:
    turns = from_json(cell, "a list of turns")
    if not isinstance(turns, list | dict):
        raise BadRow(f"{cell!r:.80} is not a list of turns. Give objects with a `role` and a `content`.")
    return [read_turn(turn) for turn in (turns if isinstance(turns, list) else [turns])]


def read_turn(given: object) -> Turn:
    # Templates test for a key's presence, so keys without a value go.
    items = given.items() if isinstance(given, dict) else ()
    named = {key.strip().lower(): value for key, value in items if value not in (None, [])}
    turn = {KEYS.get(key, key): value for key, value in named.items() if not (key in TOOL_KEYS and is_blank(value))}
    if not isinstance(turn.get("role"), str):
        raise BadRow(
            f"{given!r:.80} is neither text nor a turn. A turn has `role` and `content`, or `from` and `value`."
        )
    if (role := turn["role"].strip().lower()) not in ROLES:
        raise BadRow(f"the role `{role}` is unknown. Use system, developer, user, assistant or tool.")

    if role == "function_call" and "content" in turn:
        turn["tool_calls"] = turn.pop("content")
    elif "function_call" in turn:
        if "tool_calls" in turn:
            raise BadRow("a turn has both `function_call` and `tool_calls`. Put all its calls in `tool_calls`.")
        turn["tool_calls"] = turn.pop("function_call")
    if not is_blank(calls := turn.pop("tool_calls", None)):
        calls = from_json(calls, "a tool call")
        turn["tool_calls"] = [read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if not turn.keys() & {"content", "tool_calls", "reasoning_content", WRITTEN_CALLS, WRITTEN_TOOLS}:
        raise BadRow(f"the turn {given!r:.80} has no `content`. Give it one, or remove it.")
    for weight in [turn.pop(key) for key in WEIGHTS if key in turn]:
        if weight not in (0, 1, "0", "1"):
            raise BadRow(f"a turn has the weight {weight!r}. Give 1 to learn it, or 0 to leave it out of the loss.")
        turn["weight"] = int(weight)
    return cast(Turn, turn | {"role": ROLES[role], "content": read_content(turn.get("content", ""), ROLES[role])})


def read_content(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(is_text_part, content)):
        return "".join(part["text"] for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    other = next(part for part in content if not is_text_part(part)) if isinstance(content, list) else content
    raise BadRow(f"a turn's content holds {other!r:.80}. Give text, or parts of the type `text`.")


def is_text_part(part: object) -> bool:
    kinds = ("text", "input_text", "output_text")
    return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get("text"), str)


def read_call(call: object) -> Call:
    """OpenAI writes the arguments as JSON text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"the tool call {call!r:.80} names no function. Give it a `name` and `arguments`.")
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else from_json(given, "an object of arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments {given!r:.80} of `{function['name']}` have no names. Write them as an object.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(cell: object) -> list[dict[str, object]]:
    """Each in OpenAI's wrapping, which ShareGPT files leave out."""
    tools = [] if is_blank(cell) else from_json(cell, "a list of tools") or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow(f"{cell!r:.80} is not a list of tools. Give a list with the JSON schema of each.")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def is_transcript(text: str) -> bool:
    """Whether it is a conversation in one string, as in Anthropic's hh-rlhf."""
    return bool(SPEAKER.match(text))


def transcript_turns(text: str) -> list[Turn]:
    _, *parts = SPEAKER.split(text)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [Turn(role=ROLES[speaker.lower()], content=said.strip()) for speaker, said in pairs]
