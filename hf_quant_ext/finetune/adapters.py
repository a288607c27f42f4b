"""An adapter folder, merged into its base as a float checkpoint."""

import itertools
import json
import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import AutoTokenizer

from hf_quant_kernels.files import atomic_write

from ..checkpoints import folders, modelfiles
from ..checkpoints.card.origin import public_name, recorded_snapshot
from ..checkpoints.companions import Companions, companions_of
from ..checkpoints.files import Files
from ..config import ExtConfig
from ..data.samples import takes_tokens
from ..utils import compat, workspace
from ..utils.extras import require
from ..utils.messages import format_names
from . import history, merging
from .restoring import as_float

_PREFIX = "base_model.model."  # of the keys in an adapter's file
HISTORY = ".history.json"
# PEFT's tasks that add a head to the base model, and how the classes that have that head are named.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# The tensors that an adapter may hold for an embedding or a head, and their axis that has a row for each token.
_VOCABULARY_AXES = {"weight": 0, "base_layer.weight": 0, "lora_embedding_A": 1, "lora_B.weight": 0}


class Adapter(NamedTuple):
    name: str  # as the card may show it
    folder: Path
    base: Path

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").is_file()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by their names within the model that it was trained on."""
        paths = [self.folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
        headers = Files([path for path in paths if path.is_file()][:1]).headers
        return {key.removeprefix(_PREFIX): header.shape for key, header in headers.items()}

    def companions(self, private: list[Path]) -> Companions:
        """A tokenizer that was saved with the adapter replaces all of the base's, or the two would mix."""
        base, own = (companions_of(folder, private) for folder in (self.base, self.folder))
        replaced = modelfiles.tokenizer_files(self.base) if self.has_tokenizer else []
        carried = {name: path for name, path in base.carried.items() if path not in replaced}
        merged_in = [path.name for path in modelfiles.adapter_files(self.folder)]
        left_behind = dict.fromkeys(name for name in (*base.left_behind, *own.left_behind) if name not in merged_in)
        return Companions(carried | own.carried, list(left_behind))


def _check_settings(settings: dict[str, Any], path: Path) -> None:
    """PEFT takes these unchecked, and fails later without naming them."""
    from peft import PeftType

    if (kind := settings.get("peft_type")) not in list(PeftType):
        raise ValueError(f"{path} has peft_type = {kind!r}. It should be one that this PEFT knows, such as 'LORA'.")
    if kind != PeftType.LORA:
        return
    if not isinstance(rank := settings.get("r", 0), int):
        raise ValueError(f"{path} has r = {rank!r}. It should be an integer.")
    for key in ("lora_alpha", "lora_dropout"):
        value = settings.get(key, 0)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(f"{path} has {key} = {value!r}. It should be a finite number.")


def find_adapter(name: str, folder: Path, base: str | None, variant: str | None) -> Adapter:
    require("peft", "Merging an adapter")
    settings = modelfiles.read_json(folder / modelfiles.ADAPTER_CONFIG)
    _check_settings(settings, folder / modelfiles.ADAPTER_CONFIG)
    if not any(folder.glob("adapter_model.*")):
        raise FileNotFoundError(f"{name} has an {modelfiles.ADAPTER_CONFIG}, but no adapter_model.safetensors")
    named = base or settings.get("base_model_name_or_path")
    if not (named and isinstance(named, str)):
        raise ValueError(f"{name} is an adapter that does not name its base model. Give that with --base.")
    snapshot: dict[str, Any] = {"revision": settings.get("revision")} | recorded_snapshot(history.note_on_base(folder))
    try:
        found = folders.find_folder(named, variant=variant, **({} if base else snapshot))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The adapter's base is missing: {error}. --base says where it is.") from None
    head = _HEADS.get(str(settings.get("task_type")))
    if head and not (modelfiles.read_json(found / "config.json").get("architectures") or [""])[0].endswith(head):
        raise ValueError(
            f"{name} adds a head that {named} lacks, and does not record its labels. Load it in Python, and call "
            "hf_quant_ext.quantize."
        )
    return Adapter(public_name(folder) or folder.resolve().name, folder, found)


def _vocabulary_size(adapter: Adapter, shapes: dict[str, tuple[int, ...]], model: Any, trust: bool) -> int | None:
    """The adapter's, if it is not the base's. Its tensors show any padding, which its tokenizer does not."""
    embedding = model.get_input_embeddings() if takes_tokens(model) else None
    if not isinstance(embedding, nn.Embedding):
        return None
    ends = (embedding, model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in ends]
    for name, (tail, axis) in itertools.product(names, _VOCABULARY_AXES.items()):
        if (shape := shapes.get(f"{name}.{tail}")) is not None:
            return None if shape[axis] == embedding.num_embeddings else shape[axis]
    tokens = len(AutoTokenizer.from_pretrained(adapter.folder, trust_remote_code=trust)) if adapter.has_tokenizer else 0
    return tokens if tokens > embedding.num_embeddings else None


def _is_second_copy(key: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    first = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
    return first != key and first.removeprefix(_PREFIX) in shapes


def with_adapter(adapter: Adapter, trust: bool, variant: str | None, dtype: str | None) -> Any:
    from peft import PeftModel

    model: Any = folders.load(adapter.base, trust, variant, dtype=dtype or "auto")
    history.check_adapter_fits(model, str(adapter.folder), {})
    shapes = adapter.shapes()
    if (tokens := _vocabulary_size(adapter, shapes, model, trust)) is not None:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    # An adapter for an encoder was trained on the model's body, whatever head its checkpoint has.
    children = {name for name, _ in model.named_children()}
    is_on_body = not any(key.partition(".")[0] in children for key in shapes)
    try:
        tuned = PeftModel.from_pretrained(model.base_model if is_on_body else model, adapter.folder, torch_device="cpu")
        # Only this call says which weights found no place. PEFT would go on without them.
        result = tuned.load_adapter(adapter.folder, tuned.active_adapter, torch_device="cpu")
    except RuntimeError as error:
        raise ValueError(f"The adapter does not fit its base model: {str(error)[:300]}") from None
    # If the vocabulary has changed, PEFT stores a trained embedding or head again, under a name that it does not load.
    unexpected = [key for key in result.unexpected_keys if not _is_second_copy(key, shapes)]
    if lost := [*unexpected, *result.missing_keys]:
        raise ValueError(f"The adapter does not fit its base model. These have no counterpart: {format_names(lost)}")
    merging.check_mergeable(tuned)
    return model  # PEFT has put its layers into it


def _trained_whole(model: Any) -> tuple[str, ...]:
    """How the keys of the modules that an adapter holds in full begin."""
    from peft.utils.other import ModulesToSaveWrapper

    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper))


def _stop_at_end_token(merged: Path, trust: bool) -> None:
    """A fine-tune may end its turns with another token than its base does, and only its tokenizer says so."""
    end = AutoTokenizer.from_pretrained(merged, trust_remote_code=trust).eos_token_id
    path = merged / "generation_config.json"
    settings = modelfiles.read_json(path)
    stops = settings.get("eos_token_id")
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    if end is not None and end not in stops:
        path.write_text(json.dumps(settings | {"eos_token_id": [end, *stops]}, indent=2), "utf-8")


def write_merged(
    adapter: Adapter,
    companions: Companions,
    out: Path,
    config: ExtConfig,
    absent: list[str],
    trust: bool,
    variant: str | None,
    dtype: str | None,
) -> dict[str, Any]:
    """Unless an earlier run has. `absent` is what the base lacks. Returns the history that the result should record."""
    if not (out / HISTORY).is_file():
        shutil.rmtree(out, ignore_errors=True)
        model: Any = with_adapter(adapter, trust, variant, dtype)
        random = {key for key in absent if not key.startswith(_trained_whole(model))}
        out.mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=out) as pieces, workspace.using(workspace.FolderWorkspace(Path(pieces))):
            model = merging.merged(model)
            facts = as_float(model, config) | {"adapter": f"the adapter {adapter.name}"}
            setattr(model, compat.IGNORED_ON_SAVE, {*(getattr(model, compat.IGNORED_ON_SAVE) or ()), *random})
            model.save_pretrained(out, max_shard_size="1GB")
        companions.copy_to(out)
        if adapter.has_tokenizer and model.can_generate():
            _stop_at_end_token(out, trust)
        with atomic_write(out / HISTORY) as draft:
            draft.write_text(json.dumps(facts))
    return modelfiles.read_json(out / HISTORY)
