"""The code in a model card."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedModel

from ..modelfiles import read_json
from ..sentence_files import sentence_class

_CHAT = 'chat = [{"role": "user", "content": "What is the capital of France?"}]'
_PROMPT = '"The capital of France is"'
_SENTENCE_USES = {
    "SentenceTransformer": 'print(model.encode(["The weather is fine.", "It is a sunny day."]).shape)',
    "SparseEncoder": 'print(model.encode(["The weather is fine.", "It is a sunny day."]).shape)',
    "CrossEncoder": 'print(model.predict([("How is the weather?", "It is a sunny day.")]))',
}


def _tokenizer_folder(folder: Path, base: str | None) -> Path | None:
    """The checkpoint's own, or the base model's if that is in the cache."""
    if (folder / "tokenizer_config.json").is_file():
        return folder
    try:
        cached = try_to_load_from_cache(base, "tokenizer_config.json") if base else None
    except HFValidationError:
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _has_chat_template(folder: Path) -> bool:
    return (folder / "chat_template.jinja").is_file() or bool(
        read_json(folder / "tokenizer_config.json").get("chat_template")
    )


def _blocks(packages: str, *python: str) -> list[str]:
    # No package index has this library, so a command with its name would install whatever someone registers there.
    needs = f"This needs {packages}, installed as its README shows."
    return [needs, "", "```python", *python, "```"]


def _for_language_model(where: str, trust: str, words: str, chats: bool, serves: bool) -> list[str]:
    if chats:
        inputs = [
            _CHAT,
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
        served = [_CHAT, "print(llm.chat(chat)[0].outputs[0].text)"]
    else:
        inputs = [f'inputs = tokenizer({_PROMPT}, return_tensors="pt")']
        served = [f"print(llm.generate({_PROMPT})[0].outputs[0].text)"]
    blocks = _blocks(
        "hf-quant-ext",
        "import hf_quant_ext",
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        where,
        f"model = AutoModelForCausalLM.from_pretrained(checkpoint{trust})",
        f"tokenizer = AutoTokenizer.from_pretrained({words})",
        *inputs,
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))",
    )
    llm = ["from vllm import LLM", "", where, f"llm = LLM(checkpoint, tokenizer={words}{trust})", *served]
    return [*blocks, "", "With vLLM:", "", "```python", *llm, "```"] if serves else blocks


def snippets(model: PreTrainedModel, base: str | None, folder: Path, repo_id: str | None, serves: bool) -> list[str]:
    """Lines of Markdown. `folder` holds the files that are saved with the model."""
    where = (
        f"checkpoint = {json.dumps(repo_id)}" if repo_id else 'checkpoint = "."  # this folder, or its name on the Hub'
    )
    kind, is_remote = type(model).__name__, type(model).__module__.startswith("transformers_modules")
    trust = ", trust_remote_code=True" if is_remote else ""
    if opener := sentence_class(folder):
        start = ["import hf_quant_ext", f"from sentence_transformers import {opener}", "", where]
        use = [f"model = {opener}(checkpoint{trust})", _SENTENCE_USES[opener]]
        return _blocks("sentence-transformers and hf-quant-ext", *start, *use)
    writes = model.can_generate() and kind.endswith(("ForCausalLM", "LMHeadModel"))
    tokenizer = _tokenizer_folder(folder, base) if writes else None
    if writes and (tokenizer or base):
        words = "checkpoint" if tokenizer == folder else json.dumps(base)
        return _for_language_model(where, trust, words, tokenizer is not None and _has_chat_template(tokenizer), serves)
    kind = "AutoModelForCausalLM" if writes else "AutoModel" if is_remote else kind
    start = ["import hf_quant_ext", f"from transformers import {kind}", "", where]
    return _blocks("hf-quant-ext", *start, f"model = {kind}.from_pretrained(checkpoint{trust})")
