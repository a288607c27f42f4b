"""sentence-transformers ends a save by writing the float model's card over ours."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from ..checkpoints.card.readme import write_card
from ..finetune.history import our_quantizer


def keep_our_card(package: ModuleType) -> None:
    for name in ("SentenceTransformer", "CrossEncoder", "SparseEncoder"):
        if (kind := getattr(package, name, None)) is not None:
            kind.save = _with_our_card(kind.save)


def _with_our_card(stock: Any) -> Any:
    @functools.wraps(stock)
    def save(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, path, *args, **kwargs)
        quantized = [module for module in self.modules() if our_quantizer(module)]
        # Otherwise the parts lie in subfolders, and each keeps its own card.
        if path is not None and len(quantized) == 1 and any(Path(path).glob("model*.safetensors")):
            write_card(quantized[0], Path(path))
        return result

    return save
