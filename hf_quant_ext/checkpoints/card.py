"""The model card. Our part stands between two comments, and whatever else a card says is kept."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from ..formats import OUR_KEY
from ..messages import listed, size, warn
from ..report import summary
from ..structure import find_layers
from . import readers
from .origin import card_data, license_in

_START, _END = "<!-- hf-quant-ext: start -->", "<!-- hf-quant-ext: end -->"
_BLANK_TEMPLATE = "This model card has been automatically generated"
_METHODS = {"hqq": "HQQ", "awq": "AWQ", "w8a8": "W8A8", "fp8": "FP8"}
_QUALITY = {
    "kl": "KL divergence from the base model",
    "top_token_agreement": "Top-token agreement",
    "perplexity": "Perplexity",
    "base_perplexity": "Perplexity of the base model",
    "tokens": "Tokens measured",
}


def _text(value: object) -> str:
    """Safe in a Markdown paragraph or table cell."""
    return re.sub(r"[\\`*_{}\[\]<>|&#!~$]", lambda found: f"\\{found[0]}", " ".join(str(value).split()))


def _snippets(model: Any, config: dict[str, Any], folder: Path, repo_id: str | None, serves: bool) -> list[str]:
    base, kind = config[OUR_KEY].get("base_model"), type(model).__name__
    where = f"checkpoint = {json.dumps(repo_id or '.')}" + (
        "" if repo_id else "  # this folder, or its name on the Hub"
    )
    remote = type(model).__module__.startswith("transformers_modules")
    chats = model.can_generate() and kind.endswith(("ForCausalLM", "LMHeadModel"))
    kind = "AutoModelForCausalLM" if chats else "AutoModel" if remote else kind
    trust = ", trust_remote_code=True" * remote
    own_tokenizer = (folder / "tokenizer_config.json").exists()
    words = "checkpoint" if own_tokenizer else json.dumps(base) if base else None
    lines = ["import hf_quant_ext", f"from transformers import {kind}" + ", AutoTokenizer" * bool(chats and words), ""]
    lines += [where, f"model = {kind}.from_pretrained(checkpoint{trust})"]
    if chats and words:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained({words})",
            'inputs = tokenizer("The capital of France is", return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))",
        ]
    blocks = ["```python", *lines, "```"]
    if chats and words and serves:
        llm = f"llm = LLM(checkpoint, tokenizer={words}{trust})"
        ask = 'print(llm.generate("The capital of France is")[0].outputs[0].text)'
        blocks += ["", "With vLLM:", "", "```python", "from vllm import LLM", "", where, llm, ask, "```"]
    return blocks


def quality_lines(quality: dict[str, Any]) -> list[str]:
    rows = [f"| {label} | {quality[name]:.5g} |" for name, label in _QUALITY.items() if name in quality]
    return [
        "### Measured quality",
        "",
        f"On {_text(quality.get('text', 'text'))}.",
        "",
        "| | |",
        "| --- | --- |",
        *rows,
        "",
    ]


def _our_part(model: Any, config: dict[str, Any], folder: Path, repo_id: str | None) -> str:
    section, report = config[OUR_KEY], summary(model)
    schemes = {row.name: row.scheme for row in report.layers if row.scheme}
    served = readers.vllm(config, find_layers(model), schemes)
    files = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    facts = {
        "Method": _METHODS.get(section["method"], "quantized by another tool"),
        "Format": config["quant_method"],
        "Weight files": size(files),
        "Quantized layers": f"{size(report.quantized_bytes)}, {report.bits_per_weight:.2f} bits a weight",
        "Calibration": f"{section['calibration']['tokens']} tokens" if "calibration" in section else "none recorded",
        "Opens in stock transformers": readers.stock_transformers(config),
        "Opens in vLLM": served,
    }
    base = section.get("base_model")
    source = f"[{_text(base)}](https://huggingface.co/{base})" if base else "a model"
    lines = [_START, "## Quantization", "", f"This is {source}, quantized and saved with hf-quant-ext.", ""]
    lines += ["| | |", "| --- | --- |", *(f"| {name} | {_text(value)} |" for name, value in facts.items()), ""]
    lines += ["| Layers | Stored as |", "| --- | --- |"]
    lines += [f"| {_text(listed(names, 12))} | {_text(what)} |" for what, names in report.grouped().items()]
    lines += ["", "Norms, biases and other small tensors stay in floating point.", ""]
    lines += quality_lines(section["quality"]) if "quality" in section else []
    return "\n".join([*lines, "### Use", "", *_snippets(model, config, folder, repo_id, served.opens), _END])


def _hub_license(base_model: str) -> dict[str, str] | None:
    try:
        return license_in(card_data(Path(hf_hub_download(base_model, "README.md"))))
    except (HfHubHTTPError, OSError):
        return None


def _existing(path: Path) -> tuple[dict[str, Any], str]:
    content = path.read_bytes() if path.exists() else b""
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    if not content.strip():
        return {}, ""
    text = content.decode(encoding).replace("\r\n", "\n")
    if not text.lstrip().startswith("---"):
        return {}, text
    card = ModelCard(text)
    blank = _BLANK_TEMPLATE in card.text and card.text.count("[More Information Needed]") > 30
    return card.data.to_dict(), "" if blank else card.text


def write_card(model: Any, folder: Path, repo_id: str | None = None) -> None:
    path, config = folder / "README.md", model.hf_quantizer.quantization_config.stored
    section = config[OUR_KEY]
    try:
        data, text = _existing(path)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        warn(f"{path} cannot be read as a model card ({error}), so it is left as it is.")
        return
    base, licence = section.get("base_model"), section.get("license")
    if base and repo_id and not licence:  # a push is online anyway
        licence = _hub_license(base)
    ours = [section["method"]] * (section["method"] in _METHODS) + [config["quant_method"]]
    stale = {*_METHODS, "compressed-tensors", "hqq_ext"} if _START in text else set()
    tags = [tag for tag in data.get("tags") or () if tag not in stale]
    data = {"library_name": "transformers", **(licence or {}), **data}
    data["tags"] = list(dict.fromkeys([*tags, "hf-quant-ext", "quantized", *ours]))
    if base:
        data["base_model"] = base
    if "base_model" in data:
        data["base_model_relation"] = "quantized"
    before, _, rest = text.partition(_START)
    after = rest.partition(_END)[2]
    body = "\n\n".join(
        part.strip("\n") for part in (before, _our_part(model, config, folder, repo_id), after) if part.strip()
    )
    ModelCard(f"---\n{yaml.safe_dump(data, sort_keys=False, allow_unicode=True)}---\n\n{body}\n").save(path)
