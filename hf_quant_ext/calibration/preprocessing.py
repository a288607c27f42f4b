"""The model's own tokenizer and processor, which turn samples into its inputs."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..config.data import chats, media
from ..config.data.records import WithMedia

_INPUTS = {media.IMAGE: {"pixel_values"}, media.AUDIO: {"input_features", "input_values"}}
_QUESTIONS = {media.IMAGE: "Describe this picture.", media.AUDIO: "What is said here?"}
# Longer recordings are cut, unless the model has a window of its own.
_WINDOW_SECONDS = 30


def token_ids(item: Any, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Of a text or a chat."""
    if isinstance(item, Tensor):
        return item
    rendered = None if isinstance(item, str) else chats.render(item, tokenizer)
    text = rendered or (item if isinstance(item, str) else "\n".join(chats.texts_of(item)))
    text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, which tokenizers refuse
    return torch.tensor(tokenizer(text, add_special_tokens=rendered is None, verbose=False).input_ids, dtype=torch.long)


class Preprocessing:
    def __init__(self, model: PreTrainedModel, download: dict[str, Any]) -> None:
        """`download` says where the weights came from, in the arguments of `from_pretrained`."""
        self.model, self._download = model, download

    def _load(self, auto: Any) -> Iterator[Any]:
        """From beside the weights first. A subfolder that has none shares its repository's."""
        for subfolder in dict.fromkeys([self._download.get("subfolder") or "", ""]):
            options = self._download | {"subfolder": subfolder, "trust_remote_code": False}
            try:
                yield auto.from_pretrained(self.model.config.name_or_path, **options)
            except Exception as error:  # each kind fails in its own way
                self._cause = str(error).strip().split("\n")[0]

    @functools.cached_property
    def tokenizer_if_any(self) -> Any:
        self._cause = "it has no vocabulary"
        found = self._load(AutoTokenizer)
        return next((t for t in found if len(t("calibration", add_special_tokens=False).input_ids)), None)

    @property
    def tokenizer(self) -> Any:
        if self.tokenizer_if_any is None:
            raise ValueError(
                f"calibration_data is text, but no tokenizer loads from {self.model.config.name_or_path} "
                f"({self._cause}). Pass token ids."
            )
        return self.tokenizer_if_any

    @functools.cached_property
    def processor(self) -> Any:
        if (found := next(self._load(AutoProcessor), None)) is None:
            raise ValueError(
                f"calibration_data holds pictures or sound, but no processor loads from "
                f"{self.model.config.name_or_path} ({self._cause}). Pass batches of tensors."
            )
        return found

    def reads(self, kind: str) -> bool:
        return not _INPUTS[kind].isdisjoint(inspect.signature(self.model.forward).parameters)

    def batches(self, sample: WithMedia) -> list[dict[str, Any]]:
        """One for a sample with pictures, and one for each window of sound."""
        pictures = [media.picture(part) for part in sample.media if part.kind == media.IMAGE]
        sounds = [part for part in sample.media if part.kind == media.AUDIO]
        if not sounds:
            return [self._batch(sample.words, media.IMAGE, pictures, {})]
        extractor = getattr(self.processor, "feature_extractor", self.processor)
        rate = extractor.sampling_rate
        length = getattr(extractor, "n_samples", _WINDOW_SECONDS * rate)
        waves = [media.sound(part, rate) for part in sounds]
        # A last scrap of under half a second is too short for some models' convolutions.
        windows = [wave[at : at + length] for wave in waves for at in range(0, max(1, len(wave) - rate // 2), length)]
        words = sample.words if len(windows) == 1 else ""  # nothing says which window a word belongs to
        return [self._batch(words, media.AUDIO, [window], {"sampling_rate": rate}) for window in windows]

    def _batch(self, words: Any, kind: str, inputs: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        model, processor = self.model, self.processor
        text = words if isinstance(words, str) else "\n".join(chats.texts_of(words))
        if model.config.is_encoder_decoder or "input_ids" not in inspect.signature(model.forward).parameters:
            encoder = getattr(processor, "image_processor" if kind == media.IMAGE else "feature_extractor", processor)
            batch = dict(encoder(inputs, return_tensors="pt", **options))
            if text and model.config.is_encoder_decoder:
                ids = token_ids(text, processor.tokenizer)[: getattr(model.config, "max_target_positions", 512)]
                batch["decoder_input_ids"] = ids.expand(len(inputs), -1)
            return batch
        placeholder = str(getattr(processor, f"{kind}_token", None) or "")
        chat = [{"role": "user", "content": words or _QUESTIONS[kind]}] if isinstance(words, str) else words
        chat = _with_placeholders(chat, kind, len(inputs), placeholder)
        if getattr(processor, "chat_template", None):
            prompt = processor.apply_chat_template(chat, tokenize=False)
        else:
            prompt = placeholder * len(inputs) + "\n".join(chats.texts_of(chat))
            options = options if placeholder else options | {"truncation": True}  # such as CLIP's 77 positions
        given = {"images" if kind == media.IMAGE else "audio": inputs}
        return dict(processor(text=[prompt], return_tensors="pt", **given, **options))


def _with_placeholders(chat: chats.Chat, kind: str, count: int, placeholder: str) -> chats.Chat:
    """The pictures or sounds open the user's first turn. Marks that the text had for them are taken out."""
    chat = chats.in_parts(chat)
    for turn in chat:
        turn["content"][0]["text"] = turn["content"][0]["text"].replace(f"<{kind}>", "").replace(placeholder, "")
    first = next((turn for turn in chat if turn["role"] == "user"), chat[0])
    first["content"][:0] = [{"type": kind} for _ in range(count)]
    return chat
