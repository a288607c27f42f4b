"""Makes the batches that the model is calibrated on."""

import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import logging

from ..devices import input_device, seeded
from .sources import Records

Batch = dict[str, Any]

SAMPLE_TOKENS = 512
DEFAULT_TOKENS = 16_384  # of given text, unless calib_size says otherwise
DEFAULT_BATCHES = 32  # of processor batches
SELF_SAMPLES, SELF_TOKENS = 32, 256
_BATCH_TOKENS = 1024
# Long texts are tokenized in pieces of this many characters, and only the pieces that are drawn.
_PIECE = 1 << 14


def longest(model: Any, wanted: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    reserved = 0 if model.can_generate() else 2  # by RoBERTa and its like
    return min(wanted, positions - reserved) if isinstance(positions, int) and positions > 2 else wanted


def takes_tokens(model: Any) -> bool:
    return model.main_input_name == "input_ids" or (
        "input_ids" in inspect.signature(model.forward).parameters and not model.config.is_encoder_decoder
    )


def _draw(seed: int, content: Any) -> bytes:
    """A place in a seeded order that depends on the content alone, so the order of the data does not matter."""
    return hashlib.sha256(repr((seed, content.tolist() if isinstance(content, Tensor) else content)).encode()).digest()


def _tokenizer(model: Any) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=False)
        if len(tokenizer("calibration", add_special_tokens=False).input_ids):
            return tokenizer
        cause = "it has no vocabulary"
    except Exception as error:  # each kind of tokenizer fails in its own way
        cause = str(error).strip().split("\n")[0]
    raise ValueError(
        f"calibration_data is text, but no tokenizer loads from {model.config.name_or_path} ({cause}). Pass token ids."
    )


def token_ids(item: Any, tokenizer: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if isinstance(item, str):
        return torch.tensor(tokenizer(item, verbose=False).input_ids)
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("calibration_data holds chats, but this model's tokenizer has no chat template")
    text = tokenizer.apply_chat_template(item, tokenize=False)
    return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _pieces(item: Any) -> list[Any]:
    return [item[at : at + _PIECE] for at in range(0, len(item), _PIECE)] if isinstance(item, str) else [item]


def from_records(model: Any, records: Records, count: int | None, seed: int) -> tuple[list[Batch], bool]:
    """The batches, and whether some of the data was left over. Needs no weights, so it fails before they load."""
    given = [item for item in records.items if isinstance(item, dict)]
    pieces = [piece for item in records.items if not isinstance(item, dict) for piece in _pieces(item)]
    if pieces and not takes_tokens(model):
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, so calibrate it on processor batches.")
    tokenizer = _tokenizer(model) if any(not isinstance(piece, Tensor) for piece in pieces) else None
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None) or 1 << 62
    pieces.sort(key=lambda piece: _draw(seed, piece))
    left = records.truncated or len(given) > (count or DEFAULT_BATCHES)
    # Four times the need is tokenized, so that the samples come from many places.
    samples: list[Tensor] = []
    for piece in pieces:
        if (len(samples) >= 4 * count) if count else (sum(map(len, samples)) >= 4 * DEFAULT_TOKENS):
            left = True
            break
        ids = token_ids(piece, tokenizer)
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
            raise ValueError(f"calibration_data holds token ids outside this model's vocabulary of {vocabulary}")
        samples += [part for part in ids.split(longest(model, SAMPLE_TOKENS)) if len(part)]
    samples.sort(key=lambda sample: _draw(seed, sample))
    ends = torch.tensor([len(sample) for sample in samples], dtype=torch.long).cumsum(0)
    used = samples[: count or int((ends <= DEFAULT_TOKENS).sum())]
    if not used and not given:
        raise ValueError("calibration_data holds no tokens")
    return [*map(dict, given[: count or DEFAULT_BATCHES]), *batched(used)], left or len(used) < len(samples)


def batched(samples: list[Tensor]) -> list[Batch]:
    """Only samples of one length go together, so there is no padding."""
    by_length: dict[int, list[Tensor]] = {}
    for sample in sorted(samples, key=len, reverse=True):
        by_length.setdefault(len(sample), []).append(sample)
    stacks = [part for n, same in by_length.items() for part in torch.stack(same).split(max(1, _BATCH_TOKENS // n))]
    # The first batch is run many times for each block, to trace and prove folds, so it is one sample.
    stacks[:1] = [part for stack in stacks[:1] for part in (stack[:1], stack[1:]) if len(part)]
    return [{"input_ids": ids} for ids in stacks]


def check_can_write(model: Any) -> None:
    if not (model.can_generate() and takes_tokens(model)) or model.config.is_encoder_decoder:
        raise ValueError(
            f"{type(model).__name__} cannot write its own calibration text. Pass calibration_data: a file, "
            "strings, token ids, or processor batches for images and audio."
        )


class _Ticker:
    """A streamer that only moves a progress bar."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def put(self, tokens: Tensor) -> None:
        self.bar.update(tokens.numel())

    def end(self) -> None:
        pass


def self_written(model: Any, count: int | None, seed: int, length: int = SELF_TOKENS) -> Tensor:
    """[count, length] token ids. Each sample starts from a random token and goes on at temperature 1."""
    config, count, length = model.config.get_text_config(), count or SELF_SAMPLES, longest(model, length)
    marks = {
        v
        for c in (model.config, config)
        for k, v in vars(c).items()
        if k.endswith(("token_id", "token_index")) and isinstance(v, int)
    }
    start = model.generation_config.bos_token_id
    # Low ids are the frequent tokens of most vocabularies.
    common = torch.tensor([token for token in range(min(config.vocab_size, 8192)) if token not in marks])
    media = [v for k, v in vars(model.config).items() if k.startswith(("image_token", "video_token", "audio_token"))]
    settings = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_length=length,
        pad_token_id=0,
        suppress_tokens=[token for token in media if isinstance(token, int) and token < config.vocab_size] or None,
    )
    own, model.generation_config = model.generation_config, settings  # or its stop tokens and penalties would apply
    device = input_device(model)
    bar, written = logging.tqdm(total=count * length, desc="Writing calibration text", unit="token"), []
    try:
        with seeded(device, seed), torch.no_grad():
            prompts = common[torch.randint(len(common), (count, 1))]
            if isinstance(start, int) and 0 <= start < config.vocab_size:
                prompts = torch.cat([torch.full_like(prompts, start), prompts], 1)
            for part in prompts.to(device).split(SELF_SAMPLES):
                written.append(
                    model.generate(input_ids=part, attention_mask=torch.ones_like(part), streamer=_Ticker(bar))
                )
    finally:
        model.generation_config = own
        bar.close()
    return torch.cat(written).cpu()


def completed(model: Any, batch: Batch) -> Batch:
    """On the model's device, with the decoder's side of an encoder-decoder's input filled in."""
    batch = {name: value for name, value in batch.items() if name != "labels" or model.config.is_encoder_decoder}
    for name, value in batch.items():
        if isinstance(value, Tensor):
            batch[name] = value.to(input_device(model), model.dtype if value.is_floating_point() else None, copy=True)
    if model.config.is_encoder_decoder and not batch.keys() & {"decoder_input_ids", "labels"}:
        if not model.can_generate():
            raise ValueError(f"Calibration batches for {type(model).__name__} need decoder_input_ids.")
        with torch.no_grad():
            batch["decoder_input_ids"] = model.generate(**batch, max_new_tokens=longest(model, 40) - 1, do_sample=False)
    parameters = inspect.signature(model.forward).parameters
    caches = "use_cache" in parameters or (model.can_generate() and "kwargs" in parameters)
    return batch | {"use_cache": False} if caches else batch


def count_tokens(batch: Batch) -> int:
    """Text tokens on both sides, or for a model that reads none, the number of inputs."""
    ids = [batch[name] for name in ("input_ids", "decoder_input_ids", "labels") if name in batch]
    padding = int((batch["attention_mask"] == 0).sum()) if "attention_mask" in batch and "input_ids" in batch else 0
    return sum(part.numel() for part in ids) - padding or len(next(v for v in batch.values() if isinstance(v, Tensor)))
