"""The files that go with a model's weights: those that a loader reads, and the licence. Any other may be private."""

import ast
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from transformers.dynamic_module_utils import get_relative_import_files

from ..utils.messages import printable
from . import modelfiles
from .sentence_files import module_folders, sentence_modules

# Single families read these: Qwen-Omni's voices, Bark's, and wav2vec2's language adapters and n-gram model.
_OF_FAMILIES = (
    *("spk_dict.pt", "speaker_embeddings_path.json", "speaker_embeddings/**/*.npy"),
    *("adapter.*.safetensors", "adapter.*.bin", "alphabet.json", "language_model/*"),
)
_OF_SENTENCE_MODULES = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin")
_LICENCE = re.compile(
    r"(\w+[-_ ])?(licen[cs]e|notice|copying|use_policy)([-_.](agreement|apache|code|mit|model|weights))?"
    r"(\.(txt|md|rst|pdf|html))?",
    re.IGNORECASE,
)
# A save writes these afresh.
_REWRITTEN = ("config.json", "README.md", *modelfiles.OF_QUANTIZERS)
# Older releases of transformers saved these arguments of `from_pretrained` in a tokenizer's or a processor's config.
_PRIVATE_KEYS = {
    *("token", "use_auth_token", "proxies", "cache_dir"),
    *("name_or_path", "_name_or_path", "tokenizer_file", "special_tokens_map_file"),
}


class Companions(NamedTuple):
    carried: dict[Path, Path]  # each file's name in the output, and where it is now
    left_behind: list[str]

    def copy_to(self, target: Path) -> None:
        for name, source in self.carried.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            settings = modelfiles.read_json(source) if name.name.endswith("_config.json") else {}
            if settings.keys() & _PRIVATE_KEYS:
                public = {key: value for key, value in settings.items() if key not in _PRIVATE_KEYS}
                (target / name).write_text(json.dumps(public, indent=2), "utf-8")
            else:
                shutil.copyfile(source, target / name)


def companions_of(source: Path, private: Iterable[Path] = ()) -> Companions:
    """`private` are files and folders that stay behind whatever their names, such as calibration data."""
    hidden = {path.expanduser().resolve() for path in private} - {source.resolve(), *source.resolve().parents}
    licences = [path for path in source.iterdir() if _LICENCE.fullmatch(path.name)]
    carried = {
        path.relative_to(source): path
        for path in sorted({*_read_by_loaders(source), *licences})
        if path.is_file() and hidden.isdisjoint([path.resolve(), *path.resolve().parents])
    }
    weights = [path.name for path in modelfiles.all_weight_files(source)]
    weights += [own.name] if (own := modelfiles.autogptq_weights(source)) else []
    accounted = {*weights, *_REWRITTEN, "qmodel.pt", "__pycache__", *(name.parts[0] for name in carried)}
    left_behind = [
        path.name + "/" * path.is_dir()
        for path in sorted(source.iterdir())
        if path.name not in accounted and not path.name.startswith(".")
    ]
    return Companions({name: path for name, path in carried.items() if str(name) not in _REWRITTEN}, left_behind)


def describe_left_behind(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    listed = ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
    return printable(f"Left behind, as no loader reads them: {listed}.")


def _read_by_loaders(source: Path) -> Iterator[Path]:
    modules = module_folders(source)
    for folder in (source, *source.glob("*_tokenizer"), *modules):  # a processor may have a second tokenizer
        yield from modelfiles.side_files(folder)
        yield from modelfiles.tokenizer_files(folder)
    for pattern in _OF_FAMILIES:
        yield from source.glob(pattern)
    for folder in modules:
        for pattern in _OF_SENTENCE_MODULES:
            yield from folder.glob(pattern)
    for code in _own_code(source):
        yield code
        yield from _files_named_in(code, source)


def _own_code(source: Path) -> set[Path]:
    """The modules that the folder's configs name, and those that they import."""
    classes: list[object] = [kind for kind, _ in sentence_modules(source)]
    for path in modelfiles.side_files(source):
        if path.name.endswith("config.json"):
            settings = modelfiles.read_json(path)
            named = settings.get("auto_map") or ()
            for entry in named.values() if isinstance(named, dict) else named:
                classes += entry if isinstance(entry, list) else [entry]
            classes += [pipeline.get("impl") for pipeline in (settings.get("custom_pipelines") or {}).values()]
    modules = {str(name).rpartition("--")[2].rpartition(".")[0] for name in classes}
    code = {path for path in source.glob("*.py") if path.stem in modules} | set(source.glob("custom_generate/*.py"))
    return code | {Path(imported) for path in code for imported in get_relative_import_files(path)}


def _files_named_in(code: Path, source: Path) -> list[Path]:
    """Such as the vocabulary that a model's own tokenizer opens."""
    constants = {node.value for node in ast.walk(ast.parse(code.read_bytes())) if isinstance(node, ast.Constant)}
    weights = modelfiles.all_weight_files(source)
    return [path for path in source.iterdir() if path.name in constants and path not in weights]
