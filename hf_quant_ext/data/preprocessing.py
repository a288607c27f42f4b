"""The model's own tokenizer and processor, which turn samples into its inputs."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from . import chats, media
from .records import WithMedia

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


def _has_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Where there are no files, transformers may build one that has only special tokens."""
    try:
        return bool(tokenizer("calibration", add_special_tokens=False).input_ids)
    except Exception:  # tokenizers raises a bare one for a word that it has no token for
        return True


class Preprocessing:
    def __init__(self, model: PreTrainedModel, download: dict[str, Any]) -> None:
        """`download` says where the weights came from, in the arguments of `from_pretrained`."""
        self.model, self._download = model, download
        self.failure = "it has no vocabulary"  # why the last tokenizer or processor did not load

    @property
    def _subfolders(self) -> list[str]:
        """Beside the weights first. A subfolder that has no tokenizer shares its repository's."""
        return list(dict.fromkeys([self._download.get("subfolder") or "", ""]))

    def _load(self, auto: Any) -> Iterator[Any]:
        is_trusted = type(self.model).__module__.startswith("transformers_modules")  # its code is running already
        for subfolder in self._subfolders:
            options = self._download | {"subfolder": subfolder, "trust_remote_code": is_trusted}
            try:
                yield auto.from_pretrained(self.model.config.name_or_path, **options)
            except Exception as error:  # each kind fails in its own way
                self.failure = str(error).strip().split("\n")[0]

    @functools.cached_property
    def tokenizer_if_any(self) -> Any:
        return next((tokenizer for tokenizer in self._load(AutoTokenizer) if _has_vocabulary(tokenizer)), None)

    @property
    def has_tokenizer_files(self) -> bool:
        """Whether there is a tokenizer that ought to load."""
        if not (source := self.model.config.name_or_path):
            return False
        for subfolder, name in itertools.product(self._subfolders, ("tokenizer_config.json", "tokenizer.json")):
            with contextlib.suppress(OSError, HFValidationError):
                if cached_file(source, name, **self._download | {"subfolder": subfolder}):
                    return True
        return False

    @property
    def tokenizer(self) -> Any:
        if self.tokenizer_if_any is None:
            raise ValueError(
                f"calibration_data is text, but no tokenizer loads from {self.model.config.name_or_path} "
                f"({self.failure}). Pass token ids."
            )
        return self.tokenizer_if_any

    @functools.cached_property
    def processor(self) -> Any:
        if (found := next(self._load(AutoProcessor), None)) is None:
            raise ValueError(
                f"calibration_data holds pictures or sound, but no processor loads from "
                f"{self.model.config.name_or_path} ({self.failure}). Pass batches of tensors."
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
        if template := chats.template_of(processor):
            prompt = processor.apply_chat_template(chat, tokenize=False, chat_template=template)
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
