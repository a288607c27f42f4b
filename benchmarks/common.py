"""What the benchmarks share: the quality measure, the peers' quantizers, and tables."""

import json
import platform
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from hf_quant_ext.algorithms.divergence import kl_divergence
from hf_quant_ext.checkpoints.folders import find_folder
from hf_quant_ext.exporters import GgufExporter
from hf_quant_ext.model.structure import find_layers
from hf_quant_ext.nn import float_weight

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
WINDOW = 512

torch.set_grad_enabled(False)
transformers.utils.logging.disable_progress_bar()


def load(name: str, config: Any = None, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, **({"quantization_config": config} if config else {}), **options)


def write_float_gguf(name: str, path: Path) -> None:
    model = load(name, dtype=torch.float16)
    GgufExporter(model, find_folder(name), False).write(model, path, "float", requantize=False)


def _chats(path: Path, tokenizer: Any) -> str:
    """From Self-Instruct's `seed_tasks.jsonl`, through the model's template if it has one."""
    texts = []
    for task in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        example = task["instances"][0]
        asked, answered = f"{task['instruction']}\n{example['input']}".strip(), example["output"]
        chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        has_template = bool(tokenizer.chat_template)
        texts.append(
            tokenizer.apply_chat_template(chat, tokenize=False) if has_template else f"{asked}\n{answered}\n\n"
        )
    return "".join(texts)


def windows(name: str, path: Path, count: int) -> Tensor:
    """The first `count` windows of a text file, or of a file of chats."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = _chats(path, tokenizer) if path.suffix == ".jsonl" else path.read_text(encoding="utf-8")
    ids = tokenizer(text[: 20 * count * WINDOW], return_tensors="pt", verbose=False).input_ids[0]
    return ids[: count * WINDOW].view(count, WINDOW)


class Judge:
    """Mean KL divergence from the float32 model, and perplexity."""

    def __init__(self, name: str, ids: Tensor) -> None:
        model = load(name, dtype=torch.float32)
        self.ids, self.expected = ids, [model(row[None]).logits[0].log_softmax(-1) for row in ids]
        self.perplexity = self.score(self.expected)[1]

    def score(self, logits: Iterable[Tensor]) -> tuple[float, float]:
        divergences, losses = [], []
        for row, expected, found in zip(self.ids, self.expected, logits, strict=True):
            found = found.float().log_softmax(-1)
            divergences.append(kl_divergence(expected, found).mean())
            losses.append(nn.functional.nll_loss(found[:-1], row[1:]))
        return float(torch.stack(divergences).mean()), float(torch.stack(losses).mean().exp())

    def __call__(self, model: Any) -> tuple[float, float]:
        return self.score(model(row[None]).logits[0] for row in self.ids)


def linears(model: Any) -> list[tuple[nn.Module, str, nn.Linear]]:
    """Each linear layer of the blocks, with its parent and its name there."""
    parents = list(model.model.layers.modules())
    return [(p, name, child) for p in parents for name, child in p.named_children() if isinstance(child, nn.Linear)]


def rounded_by(name: str, rounding: Callable[[Tensor], Tensor]) -> Any:
    """The layers that we quantize too, each expert by itself."""
    model = load(name, dtype=torch.float32)
    for layer in find_layers(model):
        if layer.slot.module is not model.get_output_embeddings() and "router" not in layer.name:
            for matrix in float_weight(layer.slot).view(-1, *layer.shape[-2:]):
                matrix.copy_(rounding(matrix.contiguous()))
    return model


def hqq_library(weight: Tensor, bits: int) -> Tensor:
    from hqq.core.quantize import Quantizer

    codes, meta = Quantizer.quantize(
        weight, bits, group_size=64, axis=1, round_zero=bits == 4, bitpack=False, device="cpu"
    )
    return ((codes - meta["zero"]) * meta["scale"]).view_as(weight)


def seconds(run: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{found[1] if found else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    return (
        f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}, transformers {transformers.__version__}"
    )


def gpu_machine() -> str:
    import triton

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU, so the times mean nothing"
    return f"{gpu}. {machine()}, Triton {triton.__version__}"


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """For a random model. It reads any text, a byte at a time."""
    letters = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=letters)
