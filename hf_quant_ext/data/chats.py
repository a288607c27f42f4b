"""Chats in the usual spellings, and their text as a model sees it."""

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
FIXED_DATE = {"strftime_now": datetime(2025, 1, 15).strftime}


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


def render(chat: Chat, templater: Any) -> str | None:
    """Through the template of a tokenizer or processor, or None if that cannot be done.

    A template may pass over a role or a reasoning, or over content that is not in the form it expects. What it leaves
    out follows as plain text.
    """
    template = getattr(templater, "chat_template", None)
    if not template or (isinstance(template, dict) and "default" not in template):
        return None
    said, results, failure = texts_of(chat), [], None
    for form in (chat, in_parts(chat), [turn | {"content": _content(turn)} for turn in chat]):
        try:
            text = templater.apply_chat_template(form, tokenize=False, **FIXED_DATE)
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
        warn(f"The chat template refuses some chats in calibration_data ({failure}), so they are read as plain text.")
        return None
    return min(results, key=lambda result: result[0])[1]
