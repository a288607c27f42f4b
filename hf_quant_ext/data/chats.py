"""Chats in the usual spellings, and their text as a model sees it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from ..utils.messages import warn

Chat = list[dict[str, Any]]

_SPEAKERS = ("role", "from", "speaker")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant"}
# A turn's other fields that hold what was said.
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
# Some templates print today's date, which would give other tensors each day.
_TODAY = re.compile(r"""\bstrftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = datetime(2025, 1, 15)


def as_chat(item: Any) -> Chat | None:
    """A list of turns, each with a `role` and a `content`, or None if `item` is no chat."""
    if not isinstance(item, list | tuple) or not item:
        return None
    chat = []
    for given in item:
        if not isinstance(given, Mapping):
            return None
        # A table gives every turn the fields of all the others, as None.
        turn = {name: value for name, value in given.items() if value is not None}
        speaker = next((name for name in _SPEAKERS if name in turn), None)
        words = next((name for name in ("content", "value", "text") if name in turn), None)
        if speaker is None or (words is None and not turn.keys() & {"tool_calls", *_THOUGHTS}):
            return None
        role, content = str(turn.pop(speaker)), turn.pop(words, "")
        content = content.tolist() if hasattr(content, "tolist") else content
        chat.append({"role": _SHAREGPT_ROLES.get(role, role), "content": content, **turn})
    return chat


def _content(turn: dict[str, Any]) -> str:
    parts = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
    return "\n".join(filter(None, (part.get("text") if isinstance(part, Mapping) else str(part) for part in parts)))


def texts_of(chat: Chat) -> list[str]:
    said = [text for turn in chat for text in (*(turn.get(name) for name in _THOUGHTS), _content(turn))]
    return [text for text in said if isinstance(text, str) and text.strip()]


def in_parts(chat: Chat) -> Chat:
    """As the templates of models that see or hear take it."""
    return [turn | {"content": [{"type": "text", "text": _content(turn)}]} for turn in chat]


def template_of(templater: Any) -> str | None:
    """A tokenizer's or processor's, with a fixed date in its text, since transformers passes a template no function."""
    template = getattr(templater, "chat_template", None)
    if isinstance(template, dict):
        template = template.get("default")
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template) if template else None


def render(chat: Chat, templater: Any) -> str | None:
    """Through the template of a tokenizer or processor, or None if that cannot be done.

    A template may pass over a role or a reasoning, or over content that is not in the form it expects. What it leaves
    out follows as plain text.
    """
    if (template := template_of(templater)) is None:
        return None
    said, results, failure = texts_of(chat), [], None
    for form in (chat, in_parts(chat), [turn | {"content": _content(turn)} for turn in chat]):
        try:
            text = templater.apply_chat_template(form, tokenize=False, chat_template=template)
        except (TemplateError, TypeError) as error:
            failure = failure or error
            continue
        if "{'type':" in text and not any("{'type':" in part for part in said):  # it printed the list of parts
            continue
        missing = [part for part in said if part.strip() not in text]
        results.append((sum(map(len, missing)), "\n".join([text, *missing])))
        if not missing:
            break
    if not results:
        warn(f"The chat template refuses some calibration chats ({failure}), so they are read as plain text.")
        return None
    return min(results, key=lambda result: result[0])[1]
