"""Runs a GGUF file in llama.cpp itself, through llama-cpp-python."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.gguf_file import GgufFile
from ..utils.extras import require

_ALL_LAYERS = -1
_BATCH = 512


class LlamaCpp:
    def __init__(self, path: str | Path, context: int, device: str | None, keeps_logits: bool = False) -> None:
        """`context` is the most tokens that will be needed. With no `device`, a GPU is used if the build has one."""
        self.file = file = GgufFile(path)  # llama.cpp would not say what is damaged
        if file.setting("pooling_type") or file.setting("attention.causal") is False or not file.setting("block_count"):
            raise ValueError(f"{path} holds no model that writes text, so it cannot be run here")
        package = require("llama_cpp", "Running a GGUF file")
        self.context = min(context, file.setting("context_length") or context)
        try:
            self._model = package.Llama(
                os.fspath(file.paths[0]),
                n_ctx=self.context,
                n_batch=min(_BATCH, self.context),
                n_gpu_layers=0 if device == "cpu" else _ALL_LAYERS,
                n_threads=torch.get_num_threads(),
                n_threads_batch=torch.get_num_threads(),
                logits_all=keeps_logits,
                verbose=False,
            )
        except ValueError:
            raise ValueError(
                f"The llama.cpp in llama-cpp-python {package.__version__} cannot load {path}, a "
                f"{file.get('general.architecture')} model. A newer release may."
            ) from None

    def tokens(self, text: str) -> Tensor:
        return torch.tensor(self._model.tokenize(text.encode(errors="replace"), special=True), dtype=torch.int64)

    def logits(self, ids: Tensor) -> Tensor:
        """[T, vocabulary] for one sequence."""
        self._model.reset()
        self._model.eval(ids.tolist())
        return torch.tensor(self._model.scores[: len(ids)])

    def decode_speed(self, ids: Tensor) -> float:
        """Steps a second, over these tokens one at a time."""
        self.logits(ids[:1])
        start = time.perf_counter()
        for token in ids[1:].tolist():
            self._model.eval([token])
        return (len(ids) - 1) / (time.perf_counter() - start)

    def answer(self, prompt: str, raw: bool, max_new_tokens: int, temperature: float) -> Iterator[str]:
        """Its pieces as they come, through the file's chat template if it has one."""
        if (count := len(self.tokens(prompt))) >= self.context:
            raise ValueError(f"PROMPT has {count} tokens, which fills this model's context")
        options: dict[str, Any] = {"max_tokens": max_new_tokens, "temperature": temperature, "stream": True}
        for name in ("top_k", "top_p", "min_p"):
            if (value := self.file.get(f"general.sampling.{name}")) is not None:
                options[name] = value
        options["repeat_penalty"] = self.file.get("general.sampling.penalty_repeat", 1.0)
        if raw or not self.file.get("tokenizer.chat_template"):
            return (chunk["choices"][0]["text"] for chunk in self._model.create_completion(prompt, **options))
        chunks = self._model.create_chat_completion([{"role": "user", "content": prompt}], **options)
        return (chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
