"""Makes the batches that the model is calibrated on."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import logging

from ..utils.devices import input_device, seeded
from ..utils.messages import warn
from . import chats
from .padding import unpadded
from .preprocessing import Preprocessing, token_ids
from .records import WithMedia
from .sources import Records

Batch = dict[str, Any]

SAMPLE_TOKENS = 512
DEFAULT_TOKENS = 16_384  # of given text, unless calib_size says otherwise
DEFAULT_BATCHES = 32  # of processor batches
SELF_SAMPLES, SELF_TOKENS = 32, 256
BATCH_TOKENS = 1024
# Fewer than this usually means that the data was not what its owner thought.
_FEW_TOKENS = 500
# Long texts are tokenized in pieces of this many characters, and only the pieces that are drawn.
_PIECE = 1 << 14
# A chat goes through its template whole, so one with more characters is read as plain text.
_LONGEST_CHAT = 1 << 19


def clamp_seq_len(model: PreTrainedModel, wanted: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    reserved = 0 if model.can_generate() else 2  # by RoBERTa and its like
    return min(wanted, positions - reserved) if isinstance(positions, int) and positions > 2 else wanted


def vocabulary_size(model: PreTrainedModel) -> int:
    """No limit, if the config states none."""
    return getattr(model.config.get_text_config(), "vocab_size", None) or 1 << 62


def takes_tokens(model: PreTrainedModel) -> bool:
    return model.main_input_name == "input_ids" or (
        "input_ids" in inspect.signature(model.forward).parameters and not model.config.is_encoder_decoder
    )


def _draw(seed: int, content: Any) -> bytes:
    """A place in a seeded order that depends on the content alone, so the order of the data does not matter."""
    return hashlib.sha256(repr((seed, content.tolist() if isinstance(content, Tensor) else content)).encode()).digest()


def _pieces(item: Any) -> list[Any]:
    if not isinstance(item, str) and sum(map(len, said := chats.texts_of(item))) > _LONGEST_CHAT:
        item = "\n".join(said)
    return [item[at : at + _PIECE] for at in range(0, len(item), _PIECE)] if isinstance(item, str) else [item]


def from_records(
    preprocessing: Preprocessing, records: Records, count: int | None, seed: int
) -> tuple[list[Batch], bool]:
    """The batches, and whether some of the data was left over. Needs no weights, so it fails before they load."""
    items = [_readable(item, preprocessing) for item in records.items]
    given: list[Batch] = []
    left, most = records.truncated, count or DEFAULT_BATCHES
    for item in (item for item in items if isinstance(item, dict | WithMedia)):
        if len(given) >= most:
            left = True
            break
        given += preprocessing.batches(item) if isinstance(item, WithMedia) else [dict(item)]
    texts = [item for item in items if not isinstance(item, dict | WithMedia)]
    used, more = _drawn(preprocessing, texts, count, seed) if texts else ([], False)
    if not given:
        _check_amount(used, preprocessing)
    return [*given[:most], *batched(used)], left or more or len(given) > most


def _readable(item: Any, preprocessing: Preprocessing) -> Any:
    """A model that reads only text takes a sample's words without its pictures or sound."""
    if not isinstance(item, WithMedia):
        return item
    if read := [part for part in item.media if preprocessing.reads(part.kind)]:
        return item._replace(media=read)
    if not item.words:
        model = preprocessing.model
        raise ValueError(
            f"calibration_data holds {item.media[0].kind} files, and {type(model).__name__} reads "
            f"{'text' if takes_tokens(model) else model.main_input_name}."
        )
    return item.words


def _check_amount(used: list[Tensor], preprocessing: Preprocessing) -> None:
    if not used:
        raise ValueError("calibration_data holds no tokens")
    if (tokens := sum(map(len, used))) < _FEW_TOKENS:
        first, tokenizer = used[0][:16].tolist(), preprocessing.tokenizer_if_any
        warn(
            f"Only {tokens} tokens of calibration_data are used, which is too few to calibrate well. "
            f"They begin {first if tokenizer is None else tokenizer.decode(first)!r}."
        )


def _drawn(preprocessing: Preprocessing, items: list[Any], count: int | None, seed: int) -> tuple[list[Tensor], bool]:
    """Samples of token ids from texts, chats and ids, and whether some were left over."""
    model = preprocessing.model
    if not takes_tokens(model):
        raise ValueError(
            f"{type(model).__name__} reads {model.main_input_name}, so calibrate it on picture or sound files, or on "
            "processor batches."
        )
    pieces = [piece for item in items if not isinstance(item, Tensor) for piece in _pieces(item)]
    tokenizer, left = preprocessing.tokenizer if pieces else None, False
    if rows := [item for item in items if isinstance(item, Tensor)]:
        pieces += unpadded(rows, model.config.get_text_config(), preprocessing.tokenizer_if_any)
    vocabulary = vocabulary_size(model)
    pieces.sort(key=lambda piece: _draw(seed, piece))
    # Four times the need is tokenized, so that the samples come from many places.
    samples: list[Tensor] = []
    tokens = 0
    for piece in pieces:
        if (len(samples) >= 4 * count) if count else (tokens >= 4 * DEFAULT_TOKENS):
            left = True
            break
        ids = token_ids(piece, tokenizer)
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
            raise ValueError(f"calibration_data holds token ids outside this model's vocabulary of {vocabulary}")
        samples += [part for part in ids.split(clamp_seq_len(model, SAMPLE_TOKENS)) if len(part)]
        tokens += len(ids)
    samples.sort(key=lambda sample: _draw(seed, sample))
    ends = torch.tensor([len(sample) for sample in samples], dtype=torch.long).cumsum(0)
    used = samples[: count or int((ends <= DEFAULT_TOKENS).sum())]
    return used, left or len(used) < len(samples)


def batched(samples: list[Tensor]) -> list[Batch]:
    """Only samples of one length go together, so there is no padding."""
    by_length: dict[int, list[Tensor]] = {}
    for sample in sorted(samples, key=len, reverse=True):
        by_length.setdefault(len(sample), []).append(sample)
    stacks = [part for n, same in by_length.items() for part in torch.stack(same).split(max(1, BATCH_TOKENS // n))]
    # The first batch is run many times for each block, to trace and prove folds, so it is one sample.
    stacks[:1] = [part for stack in stacks[:1] for part in (stack[:1], stack[1:]) if len(part)]
    return [{"input_ids": ids} for ids in stacks]


def check_runs(model: PreTrainedModel) -> None:
    if type(model).forward is torch.nn.Module.forward:
        parts = [type(part).__name__ for part in model.children() if hasattr(part, "from_pretrained")]
        raise ValueError(
            f"{type(model).__name__} has no forward pass of its own, so it cannot be calibrated as a whole. "
            f"Load one of its parts ({', '.join(parts)}), or use a method that needs no data, such as HqqExtConfig()."
        )


def rescales_weights(model: PreTrainedModel) -> bool:
    """RWKV divides some in place at its first call. Saved after that, they would be divided again."""
    return 0 < getattr(model.config, "rescale_every", 0) < getattr(model.config, "num_hidden_layers", 0)


def can_write(model: PreTrainedModel) -> bool:
    return model.can_generate() and takes_tokens(model) and not model.config.is_encoder_decoder


def check_can_write(model: PreTrainedModel) -> None:
    if not can_write(model):
        raise ValueError(
            f"{type(model).__name__} cannot write its own calibration text. Pass calibration_data: a file, "
            'strings, token ids, pictures or sounds, or "builtin" if it reads text.'
        )


class OnTokens:
    """A streamer for `generate` that only calls a function with each step's tokens."""

    def __init__(self, put: Callable[[Tensor], object]) -> None:
        self.put = put

    def end(self) -> None:
        pass


def generate_samples(model: PreTrainedModel, count: int | None, seed: int, length: int = SELF_TOKENS) -> Tensor:
    """[count, length] token ids. Each sample starts from a random token and goes on at temperature 1."""
    config, count, length = model.config.get_text_config(), count or SELF_SAMPLES, clamp_seq_len(model, length)
    fields = [*vars(model.config).items(), *vars(config).items()]
    marks = {value for name, value in fields if name.endswith(("token_id", "token_index")) and isinstance(value, int)}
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
            ticker = OnTokens(lambda tokens: bar.update(tokens.numel()))
            for part in prompts.to(device).split(SELF_SAMPLES):
                written.append(model.generate(input_ids=part, attention_mask=torch.ones_like(part), streamer=ticker))
    finally:
        model.generation_config = own
        bar.close()
    return torch.cat(written).cpu()


def prepare_batch(model: PreTrainedModel, batch: Batch) -> Batch:
    """On the model's device, with the decoder's side of an encoder-decoder's input filled in."""
    batch = {name: value for name, value in batch.items() if name != "labels" or model.config.is_encoder_decoder}
    for name, value in batch.items():
        if isinstance(value, Tensor):
            batch[name] = value.to(input_device(model), model.dtype if value.is_floating_point() else None, copy=True)
    if model.config.is_encoder_decoder and not batch.keys() & {"decoder_input_ids", "labels"}:
        if not model.can_generate():
            raise ValueError(f"Calibration batches for {type(model).__name__} need decoder_input_ids.")
        with torch.no_grad():
            # Asked for tokens alone, Whisper leaves out those that start its decoder.
            options = {"max_new_tokens": clamp_seq_len(model, 40) - 1, "return_dict_in_generate": True}
            batch["decoder_input_ids"] = model.generate(**batch, do_sample=False, **options).sequences
    parameters = inspect.signature(model.forward).parameters
    caches = "use_cache" in parameters or (model.can_generate() and "kwargs" in parameters)
    return batch | {"use_cache": False} if caches else batch


def last_logits_only(model: PreTrainedModel) -> Batch:
    """Arguments for a call whose logits are not needed."""
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def count_tokens(batch: Batch) -> int:
    """Text tokens on both sides, or for a model that reads none, the number of inputs."""
    ids = [batch[name] for name in ("input_ids", "decoder_input_ids", "labels") if name in batch]
    padding = int((batch["attention_mask"] == 0).sum()) if "attention_mask" in batch and "input_ids" in batch else 0
    return sum(part.numel() for part in ids) - padding or len(next(v for v in batch.values() if isinstance(v, Tensor)))
