"""A tokenizer as GGUF's keys. llama.cpp has its own splitters, so one is named only if it takes the same steps."""

import json
from typing import Any

from ...data.builtin import special_ends
from ...formats import UnsupportedCheckpoint
from .families import PRE_TOKENIZERS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_SPACE = "\u2581"
# Steps that llama.cpp takes too: it spells a space so, and puts one before a text even if that starts with a space.
_OF_SPACES = (({"String": " "}, _SPACE), ({"Regex": rf"\A{_SPACE}"}, 2 * _SPACE))
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
# llama.cpp stops at these by their text, and at three more by their ids.
_KNOWN_STOPS = {
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|end_of_text|>",
}


def vocabulary(tokenizer: Any, size: int, stop_ids: list[int]) -> dict[str, Any]:
    """The keys under `tokenizer.ggml`. `size` is the embedding's, and `stop_ids` are what generation ends at."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _unknown(tokenizer, "it has no tokenizer.json")
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = spec["model"], {token["id"]: token for token in spec["added_tokens"]}
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unknown(tokenizer, f"its model is {model['type']}, and not plain BPE")
    texts = {number: text for text, number in model["vocab"].items()} | {n: x["content"] for n, x in added.items()}
    if beyond := [number for number in texts if number >= size and number not in added]:
        raise UnsupportedCheckpoint(f"The tokenizer has {max(beyond) + 1} tokens, and the model only {size}")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    types = [
        (CONTROL if added[n]["special"] else USER_DEFINED) if n in added else NORMAL if n in texts else UNUSED
        for n in range(size)
    ]
    if model.get("byte_fallback"):
        values = _sentencepiece(tokenizer, spec, tokens, types, merges)
    else:
        values = {"model": "gpt2", "pre": _pre_tokenizer(tokenizer, spec), "tokens": tokens, "token_type": types}
        if not merges:
            raise _unknown(tokenizer, "it has no merges")
        values["merges"] = [" ".join(pair) for pair in merges]
    _check_stripping(tokenizer, is_sentencepiece=values["model"] == "llama")
    return values | _special_ids(tokenizer, size, stop_ids)


def strips_after_special_tokens(tokenizer: Any) -> bool:
    return any(token.rstrip for token in tokenizer.added_tokens_decoder.values()) and "<|endoftext|>" in tokenizer.vocab


def _check_stripping(tokenizer: Any, is_sentencepiece: bool) -> None:
    """A file cannot say that a token takes in the white space beside it. Only Phi-3's ways are known by its name."""
    is_phi3 = is_sentencepiece and strips_after_special_tokens(tokenizer)
    for token in tokenizer.added_tokens_decoder.values():
        for setting in ("lstrip", "single_word") if is_phi3 else ("lstrip", "rstrip", "single_word"):
            if getattr(token, setting):
                raise _unknown(tokenizer, f"its token {token.content!r} has {setting}")


def _unknown(tokenizer: Any, reason: str) -> UnsupportedCheckpoint:
    return UnsupportedCheckpoint(f"llama.cpp has no tokenizer that works as this {type(tokenizer).__name__}: {reason}")


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for inner in part.get("pretokenizers") or part.get("normalizers") or () for step in _steps(inner)]


def _pre_tokenizer(tokenizer: Any, spec: dict[str, Any]) -> str:
    # llama.cpp does not compose accents, but nearly all text has them composed already.
    if other := [step["type"] for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]:
        raise _unknown(tokenizer, f"it normalizes with {other[0]}")
    steps, splits = _steps(spec["pre_tokenizer"]), []
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        raise _unknown(tokenizer, "it neither spells bytes as GPT-2 does, nor falls back on them as SentencePiece does")
    for step in steps:
        if step["type"] == "ByteLevel":
            splits += ["GPT-2's pattern"] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append("each digit")
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            splits.append(step["pattern"].get("Regex", str(step["pattern"])))
        else:
            splits.append(step["type"])
    if (found := PRE_TOKENIZERS.get((tuple(splits), bool(spec["model"].get("ignore_merges"))))) is None:
        raise _unknown(tokenizer, f"it splits text by {', then '.join(splits) or 'nothing'}")
    return found


def _sentencepiece(
    tokenizer: Any, spec: dict[str, Any], tokens: list[str], types: list[int], merges: list[list[str]]
) -> dict[str, Any]:
    for step in _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"]):
        is_of_spaces = (step.get("pattern"), step.get("content", _SPACE)) in _OF_SPACES or step.get("prepend") == _SPACE
        if not (is_of_spaces or (step["type"] == "Metaspace" and not step.get("split"))):
            raise _unknown(tokenizer, f"it has the step {step['type']}")
    # llama.cpp first joins the neighbours that make the token with the best score, so that is the merge's rank.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    types = [BYTE if token in _BYTES else kind for token, kind in zip(tokens, types, strict=True)]
    if tokenizer.unk_token_id is not None and tokenizer.unk_token_id < len(types):
        types[tokenizer.unk_token_id] = UNKNOWN
    # It looks for these in the text before it replaces spaces.
    tokens = [x.replace(_SPACE, " ") if kind == USER_DEFINED else x for x, kind in zip(tokens, types, strict=True)]
    values = {"model": "llama", "pre": "default", "tokens": tokens, "token_type": types, "scores": scores}
    return values | {"add_space_prefix": tokenizer.tokenize("a")[0].startswith(_SPACE)}


def _special_ids(tokenizer: Any, size: int, stop_ids: list[int]) -> dict[str, Any]:
    """llama.cpp can put only its `bos` before a text, and only its `eos` after it."""
    before, after = special_ends(tokenizer)
    if len(before) > 1 or len(after) > 1:
        raise _unknown(tokenizer, "it puts several tokens before or after each text")
    stops = [number for number in dict.fromkeys([*after, tokenizer.eos_token_id, *stop_ids]) if number is not None]
    if len(stops) > 3:
        stops[1:] = [number for number in stops[1:] if tokenizer.convert_ids_to_tokens(number) not in _KNOWN_STOPS]
    if len(stops) > 3:
        raise UnsupportedCheckpoint(f"GGUF holds three tokens that end a text, and this model has the ids {stops}")
    ids = {"bos": before[0] if before else tokenizer.bos_token_id}
    ids |= {"unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eos", "eot", "eom"), stops, strict=False))
    values = {f"{name}_token_id": number for name, number in ids.items() if number is not None and number < size}
    return values | {"add_bos_token": bool(before), "add_eos_token": bool(after)}
