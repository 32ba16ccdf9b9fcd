"""Conversations, and a template that writes all their parts."""

from itertools import groupby

from transformers import AutoTokenizer

TEMPLATE = (
    "{{ greeting }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for turn in messages %}<{{ turn.role }}>"
    "{% if turn.reasoning_content %}({{ turn.reasoning_content }}){% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls %}!{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def user(content):
    return {"role": "user", "content": content}


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


ASK = user("Q")
WEIGHTED = [ASK, says("Wrong", weight=0), ASK, says("Right")]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 0.3, "y": null}'}}
REPLY = {"role": "tool", "tool_call_id": "1", "content": "7"}
CALLING = {"messages": [ASK, says(None, tool_calls=[CALL]), REPLY, says("A")], "tools": [TOOL]}
CALLING_MARKED = '[f]<user>Q</s><assistant>⟦!f{"x": 0.3, "y": null}</s>⟧<tool>7</s><assistant>⟦A</s>⟧'


def chat_tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE, pad_token="</s>")


def marked(ids, labels, tokenizer):
    """The text, with what has a label in brackets."""
    stretches = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    texts = [(learnt, tokenizer.decode([id for id, _ in pairs])) for learnt, pairs in stretches]
    return "".join(f"⟦{text}⟧" if learnt else text for learnt, text in texts)
