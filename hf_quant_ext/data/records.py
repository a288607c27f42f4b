"""Turns one record of a data set into samples. All of its text is used, or an error names its fields."""

import contextlib
import json
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import media
from .chats import Chat, as_chat, texts_of

# These are text however short, and are joined in this order. Any other field is text if it holds more than a word.
TEXT_FIELDS = (
    *("system", "system_prompt", "title", "instruction", "context", "input", "prompt", "question", "query"),
    *("text", "content", "article", "sentence", "document", "caption", "transcript", "transcription", "data"),
    *("output", "response", "completion", "answer", "summary", "chosen", "rejected"),
)
CHAT_FIELDS = ("messages", "conversation", "conversations")
# Fields that describe a sample, and are not part of it.
_METADATA = re.compile(
    r"(.*[_ ])?(ids?|uuid|urls?|labels?|tags?|category|categories|lang|language|date|time|timestamp|license|path"
    r"|author|meta|metadata)"
)
_SENTENCE = re.compile(r"(?<!\S)([^\W\d_]+[,.;:]? ){3}[^\W\d_]+[,.;:?!]?(?!\S)")  # four words
_MODEL_INPUTS = {"pixel_values", "input_features", "input_values"}


class WithMedia(NamedTuple):
    """A sample with pictures or sound."""

    media: list[media.Media]
    words: str | Chat


def plain(value: Any) -> Any:
    """Arrays and columns that hold text or records, as lists."""
    if isinstance(value, Tensor | str) or not hasattr(value, "dtype"):
        return value
    array = np.asarray(value)
    return array.tolist() if array.dtype.kind in "OUT" else array


def is_ids(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(i, numbers.Integral) for i in value)


def _is_missing(value: Any) -> bool:
    """None, or what pandas has in its place."""
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def _is_prose(value: Any) -> bool:
    """Unlike a name, a hash, an address or a date."""
    if isinstance(value, list | tuple):
        return any(map(_is_prose, value))
    if not isinstance(value, str):
        return False
    return not value.isascii() or (len(value.split(maxsplit=1)) > 1 and re.search("[A-Za-z]", value) is not None)


def _has_sentence(value: Any) -> bool:
    """Then a field such as `reasoning_path` is text, though its name ends as those that describe a sample do."""
    if isinstance(value, list | tuple):
        return any(map(_has_sentence, value))
    return isinstance(value, str) and _SENTENCE.search(value[:1000]) is not None


def _type_of(value: Any) -> str:
    return type(value).__name__


class Record:
    def __init__(self, where: str, folder: Path) -> None:
        """`where` names the record in errors. Pictures and sounds that it names are looked for from `folder`."""
        self.where, self.folder = where, folder

    def samples(self, item: Any) -> Iterator[Any]:
        """Each is a string, a chat, a vector of token ids, a `WithMedia`, or a dict of model inputs."""
        item = plain(item)
        if isinstance(item, str):
            if item.strip():
                yield item.strip()
        elif (chat := as_chat(item)) is not None:
            yield from self._with_media(self._media_in(chat), [chat])
        elif is_ids(item):
            yield from self._id_rows(item)
        elif (found := media.from_value(item)) is not None:
            yield WithMedia([found], "")
        elif isinstance(item, Mapping):
            yield from self._from_fields(item)
        elif isinstance(item, list | tuple):
            yield from self._from_sequence(item)
        elif not _is_missing(item):
            raise ValueError(f"{self.where} is a {_type_of(item)}, not a text, a chat, token ids or a batch")

    def _from_sequence(self, items: Any) -> Iterator[Any]:
        """A batch of samples, or a text with its label."""
        if any(isinstance(item, Tensor | np.ndarray) for item in items):
            raise ValueError(
                f"{self.where} is a {_type_of(items)} that holds tensors, which may be masks or labels. "
                "Pass the token ids alone, or a dict with input_ids and attention_mask."
            )
        has_text = any(isinstance(item, str) for item in items)
        for item in items:
            if not (has_text and isinstance(item, numbers.Number)):
                yield from self.samples(item)

    def _id_rows(self, value: Any) -> list[Tensor]:
        value = plain(value)
        if not is_ids(value):
            if not isinstance(value, list | tuple):
                raise ValueError(f"{self.where} has a {_type_of(value)} where it should have token ids")
            return [row for part in value for row in self._id_rows(part)]
        ids = value.cpu() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
        if ids.is_floating_point() or ids.dim() not in (1, 2):
            raise ValueError(f"{self.where} is a {ids.dtype} tensor of {list(ids.shape)}, not token ids")
        return [row for row in torch.atleast_2d(ids.long()) if len(row)]

    def _from_ids(self, ids: Any, mask: Any) -> list[Tensor]:
        lengths = {part.shape for part in ids if isinstance(part, Tensor)} if isinstance(ids, list) else set()
        if len(lengths) == 1 and len(ids) > 1 and ids[0].dim() == 1:
            raise ValueError(
                f"The input_ids of {self.where} are a list of {len(ids)} tensors of one length. A DataLoader makes "
                "such lists, with a tensor for each position. Pass the loader or its data set, or one 2-D tensor."
            )
        rows = self._id_rows(ids)
        if _is_missing(mask):
            return rows
        masks = self._id_rows(mask.long() if isinstance(mask, Tensor) else mask)
        if list(map(len, masks)) != list(map(len, rows)):
            raise ValueError(f"The attention_mask of {self.where} does not have the shape of its input_ids")
        return [row[kept.bool()] for row, kept in zip(rows, masks, strict=True) if kept.any()]

    def _from_fields(self, item: Mapping[Any, Any]) -> Iterator[Any]:
        fields = {str(name).strip().lower(): plain(value) for name, value in item.items()}
        if is_batch(item):
            yield {name: value for name, value in item.items() if not (isinstance(value, str) or _is_prose(value))}
        elif _MODEL_INPUTS & fields.keys():
            raise ValueError(f'{self.where} must come from a processor called with return_tensors="pt"')
        elif not _is_missing(fields.get("input_ids")):
            yield from self._from_ids(fields["input_ids"], fields.get("attention_mask"))
        else:
            found = list(self._from_words(item))
            given = [value for name, value in fields.items() if name in (*TEXT_FIELDS, *CHAT_FIELDS)]
            is_blank = bool(given) and not any(isinstance(v, numbers.Number) and not _is_missing(v) for v in given)
            if not (found or is_blank or any(_is_missing(value) or _is_empty(value) for value in fields.values())):
                raise ValueError(
                    f"{self.where} has the fields {', '.join(fields)}, and none holds text, a chat or token ids. "
                    "If one does, name it text."
                )
            yield from found

    def _from_words(self, item: Mapping[Any, Any]) -> Iterator[Any]:
        """The strings make one sample. Each chat, and each member of a list, makes another."""
        strings: list[str] = []
        chats: dict[str, Chat] = {}
        attached: list[media.Media] = []
        nested: list[Any] = []
        named = [(str(name).strip().lower(), plain(value)) for name, value in item.items()]
        for place, (name, value) in enumerate(sorted(named, key=lambda field: _rank(field[0]))):
            if found := media.from_field(name, value, self.folder, self.where):
                attached += found
            elif (described := _METADATA.fullmatch(name)) and not (described[1] and _has_sentence(value)):
                continue
            elif (chat := as_chat(_parsed(value) if name in CHAT_FIELDS else value)) is not None:
                chats[f"{name} {place}" if name in chats else name] = chat
                attached += self._media_in(chat)
            elif isinstance(value, bytes) and name in TEXT_FIELDS:
                raise ValueError(f"The field {name} of {self.where} holds bytes. Decode them to text.")
            elif isinstance(value, str):
                if value.strip() and (name in (*TEXT_FIELDS, *CHAT_FIELDS) or _is_prose(value)):
                    strings.append(value.strip())
            elif isinstance(value, Mapping | list | tuple):
                nested += self._from_nested(value, name in TEXT_FIELDS or _is_prose(value))
        # A prompt that is a chat is the start of each answer.
        start = chats.pop("prompt") if "prompt" in chats and len(chats) > 1 else []
        whole = [chat if chat[: len(start)] == start else start + chat for chat in chats.values()]
        text = "\n".join(_not_repeated(strings, [part for chat in whole for part in texts_of(chat)]))
        yield from self._with_media(attached, [*whole, text] if text else [*whole])
        yield from nested

    def _from_nested(self, value: Any, strings_are_text: bool) -> Iterator[Any]:
        value = plain(value)
        if isinstance(value, Mapping):
            yield from self._from_fields(value) if "input_ids" in value else self._from_words(value)
        elif isinstance(value, list | tuple) and as_chat(value) is None:
            if strings_are_text and is_ids(value):
                yield from self._id_rows(value)
            else:
                yield from (sample for part in value for sample in self._from_nested(part, strings_are_text))
        elif isinstance(value, list | tuple) or (isinstance(value, str) and strings_are_text):
            yield from self.samples(value)

    def _media_in(self, chat: Chat) -> list[media.Media]:
        parts = [part for turn in chat if isinstance(turn.get("content"), list) for part in turn["content"]]
        fields = [field for part in parts if isinstance(part, Mapping) for field in part.items()]
        return [found for name, value in fields for found in media.from_field(name, value, self.folder, self.where)]

    def _with_media(self, attached: list[media.Media], words: list[Any]) -> list[Any]:
        return [WithMedia(attached, words[0] if words else ""), *words[1:]] if attached else words


def is_batch(item: Any) -> bool:
    """Whether a processor made it. A label or a score may be floats too, but has fewer dimensions."""
    tensors = {name: v for name, v in item.items() if isinstance(v, Tensor)} if isinstance(item, Mapping) else {}
    return any(name in _MODEL_INPUTS or (t.is_floating_point() and t.dim() > 1) for name, t in tensors.items())


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | tuple) and not (value.strip() if isinstance(value, str) else value)


def _rank(name: str) -> int:
    return TEXT_FIELDS.index(name) if name in TEXT_FIELDS else len(TEXT_FIELDS)


def _parsed(value: Any) -> Any:
    """A table's cell holds a chat as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _not_repeated(strings: list[str], said: list[str]) -> list[str]:
    """Without those that the record holds twice: a prompt beside its chat, or the parts of a formatted `text`."""
    longest = max(strings, key=len, default="")
    others = [string for string in dict.fromkeys(strings) if string != longest]
    # One part inside another is no repeat: an answer may quote its context.
    kept = [longest] if all(string in longest for string in others) and len(others) > 1 else strings
    return [string for string in kept if string not in map(str.strip, said)]
