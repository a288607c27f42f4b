"""The model card. Our part stands between two comments, and whatever else a card says is kept."""

import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError
from transformers import PreTrainedModel

from hf_quant_kernels.files import atomic_write

from ...config import METHODS
from ...data.sources import BUILTIN
from ...formats import OUR_KEY, writers
from ...formats.section import describe_source, labelled
from ...model.report import LayerSummary, Summary, families, summarize
from ...model.structure import find_layers
from ...utils.messages import cause, printable, size, warn
from ...utils.textfiles import decode
from ..sentence_files import sentence_class
from . import compatibility
from .front_matter import FrontMatter, split_card
from .origin import card_data, license_in, task_in
from .snippets import snippets

_START, _END = "<!-- hf-quant-ext: start -->", "<!-- hf-quant-ext: end -->"
_TAG = "hf-quant-ext"
_BLANK_TEMPLATE = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)


def _text(value: object) -> str:
    """Safe in a Markdown paragraph or table cell."""
    return re.sub(r"[\\`*_{}\[\]<>|&#!~$]", lambda found: f"\\{found[0]}", printable(" ".join(str(value).split())))


def _table(rows: Iterable[Sequence[object]], header: Sequence[str] = ("", "")) -> list[str]:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return [*(f"| {' | '.join(cells)} |" for cells in lines), ""]


def _layer_table(report: Summary, tied: Collection[str]) -> list[str]:
    """`tied` has the keys of weights that are another one under a second name."""

    def room(row: LayerSummary) -> str:
        return "tied" if not row.scheme and f"{row.name}.weight" in tied else size(row.bytes)

    layers = sorted(report.layers, key=lambda layer: layer.scheme is None)
    # A card says nothing of the machine that it was written on.
    stored = [replace(layer, kernel=None, reason=None if layer.scheme else layer.reason) for layer in layers]
    rows = [
        (row.name, row.scheme or f"floating point ({row.reason})", count, room(row)) for row, count in families(stored)
    ]
    return _table(rows, ("Layer", "Stored as", "Count", "Size"))


def _measurements(section: dict[str, Any]) -> list[str]:
    if not (figures := section.get("quality") or section.get("comparison")):
        return []
    measured = f"On {_text(figures.get('text', 'text'))}."
    return ["### Measured quality", "", measured, "", *_table(labelled(figures))]


def _method(model: PreTrainedModel, section: dict[str, Any]) -> dict[str, str]:
    if section["method"] not in METHODS:
        return {"Method": "quantized by another tool"}
    recipe, calibration = model.hf_quantizer.quantization_config.recipe(), section.get("calibration", {})
    algorithms = calibration.get("algorithms") or recipe.algorithms(bool(calibration))
    return {"Method": ", then ".join(algorithms)}


def _calibration(section: dict[str, Any]) -> str:
    if (found := section.get("calibration")) is None:
        return f"none, as {section['uncalibrated']}" if "uncalibrated" in section else "none recorded"
    source = " of hf-quant-ext's built-in text" if found.get("data") == BUILTIN else ""
    folded = (
        ""
        if found.get("folded", True) or section.keys() & {"folded_before", "adapter"}
        else "; no scale is folded, so the base model's adapters fit"
    )
    return f"{found['tokens']} tokens{source}{folded}"


def _our_part(model: PreTrainedModel, config: dict[str, Any], folder: Path, beside: Path, repo_id: str | None) -> str:
    section, report = config[OUR_KEY], summarize(model)
    schemes = {row.name: row.scheme for row in report.layers if row.scheme}
    served = compatibility.vllm(model, config, find_layers(model), schemes)
    files = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    facts = {
        **_method(model, section),
        **({"Source": describe_source(section["source"])} if "source" in section else {}),
        "Format": config["quant_method"],
        "Weight files": size(files),
        "Quantized layers": f"{size(report.quantized_bytes)}, {report.bits_per_weight:.2f} bits a weight",
        "Calibration": _calibration(section),
        "Opens in stock transformers": compatibility.stock_transformers(config),
        "Opens in vLLM": served,
    }
    base = section.get("base_model")
    source = f"[{_text(base)}](https://huggingface.co/{base})" if base else "a model"
    source += f" with {_text(section['adapter'])} merged in" if "adapter" in section else ""
    lines = [_START, "## Quantization", "", f"This is {source}, quantized and saved with hf-quant-ext.", ""]
    lines += _table(facts.items())
    lines += [
        *_layer_table(report, model.all_tied_weights_keys),
        "Norms, biases and other small tensors stay in floating point.",
        "",
    ]
    lines += [*_measurements(section), "### Use", ""]
    return "\n".join([*lines, *snippets(model, section.get("base_model"), beside, repo_id, served.opens), _END])


def _fetch_card(repo_id: str, token: Any, revision: str | None = None) -> Path | None:
    try:
        return Path(hf_hub_download(repo_id, "README.md", token=token, revision=revision))
    except (RemoteEntryNotFoundError, RevisionNotFoundError):
        return None
    except Exception as error:  # each release of the Hub's client has the errors of another HTTP library
        warn(f"The model card of {repo_id} could not be fetched ({cause(error)}).")
        return None


def write_pushed_card(model: PreTrainedModel, folder: Path, repo_id: str, token: Any, revision: str | None) -> None:
    """transformers has put the repository's card into `folder`, but loaded and dumped, so the file is fetched again."""
    if (own := _fetch_card(repo_id, token, revision)) is not None:
        shutil.copyfile(own, folder / "README.md")
    section = model.hf_quantizer.quantization_config.stored[OUR_KEY]
    base = _fetch_card(section["base_model"], token) if "base_model" in section and "license" not in section else None
    write_card(model, folder, repo_id, card_data(base) if base else None)


def _is_blank(text: str) -> bool:
    """Whether it is the form that transformers puts in a new repository, with nothing filled in."""
    if _BLANK_TEMPLATE not in text:
        return False
    blank = ModelCard.from_template(ModelCardData(), model_description=_BLANK_TEMPLATE).text
    return text.split() == blank.split()


def _around_our_part(text: str) -> tuple[str, str, str]:
    """What stands before our part, the part, and what follows. Without both comments, nothing is known to be ours."""
    found = re.search(f"{re.escape(_START)}((?!{re.escape(_START)}).)*?{re.escape(_END)}", text, re.DOTALL)
    if found is not None:
        return text[: found.start()], found[0], text[found.end() :]
    if _START in text or _END in text:
        warn("README.md has only one of the comments around our part, so the old part is kept. Remove it by hand.")
    return "\n" if _is_blank(text) or not text.strip() else text.rstrip("\n") + "\n\n", "", "\n"


def _describe(
    data: FrontMatter, config: dict[str, Any], base_card: dict[str, Any], old_part: str, tags: list[str]
) -> None:
    """Adds to the metadata, and changes only what an earlier save of ours wrote."""
    section = config[OUR_KEY]
    licence, task = section.get("license") or license_in(base_card), section.get("task") or task_in(base_card) or {}
    if "pipeline_tag" in task and "pipeline_tag" not in data:
        data.set("pipeline_tag", task["pipeline_tag"][0])
    if "language" in task and "language" not in data:
        data.edit_list("language", [], task["language"])
    for key, value in {"library_name": "transformers", **({} if "license" in data else licence or {})}.items():
        if key not in data:
            data.set(key, value)
    old = data.strings("tags")
    ours = old[old.index(_TAG) :] if _TAG in old else []
    new = [*tags, _TAG, "quantized", *(METHODS.keys() & {section["method"]}), config["quant_method"]]
    data.edit_list("tags", [tag for tag in ours if tag in (*METHODS, *writers()) and tag not in new], new)
    base, named = section.get("base_model"), data.strings("base_model")
    if base and (not named or f"(https://huggingface.co/{named[0]})" in old_part):
        data.set("base_model", base)
    # A card that was copied from the base model names that one's own base.
    is_our_base = data.strings("base_model") == [base] if base else bool(named)
    if is_our_base and "base_model_relation" not in data:
        data.set("base_model_relation", "finetune" if "adapter" in section else "quantized")


def write_card(
    model: PreTrainedModel,
    folder: Path,
    repo_id: str | None = None,
    base_card: dict[str, Any] | None = None,
    beside: Path | None = None,
) -> None:
    """`beside` holds the tokenizer, if `folder` is only a draft. `base_card` is the base model's metadata."""
    beside = beside or folder
    path, config = folder / "README.md", model.hf_quantizer.quantization_config.stored
    try:
        content = decode(path.read_bytes(), path) if path.exists() else ""
        metadata, text = split_card(content.replace("\r\n", "\n"))
        data = FrontMatter(metadata)
    except (ValueError, yaml.YAMLError) as error:
        warn(f"README.md cannot be read as a model card ({error}), so it is left as it is.")
        return
    before, old_part, after = _around_our_part(text)
    if sentence_class(beside) and data.strings("library_name") in ([], ["transformers"]):
        data.set("library_name", "sentence-transformers")
    _describe(data, config, base_card or {}, old_part, list(model.model_tags or ()))
    card = f"---\n{data.text}---\n{before}{_our_part(model, config, folder, beside, repo_id)}{after}"
    with atomic_write(path) as draft:
        draft.write_text(card, "utf-8", newline="\r\n" if "\r\n" in content else "\n")  # the Hub reads only UTF-8
