"""A Llama-shaped model in llama.cpp's Q4_0, made by llama.cpp's own quantizer. It is fed token ids directly."""

import ctypes
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import llama_cpp
from llama_cpp_files import write_float


@llama_cpp.llama_log_callback
def _quiet(level: int, text: bytes, data: Any) -> None:
    pass


class Peer:
    def __init__(self, model: Any, folder: Path, length: int) -> None:
        llama_cpp.llama_log_set(_quiet, None)
        llama_cpp.llama_backend_init()
        wide, narrow = folder / "f16.gguf", folder / "q4_0.gguf"
        write_float(model, wide)
        wanted = llama_cpp.llama_model_quantize_default_params()
        wanted.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(wanted)):
            raise RuntimeError("llama.cpp could not quantize the model")
        wide.unlink()
        self.bytes, self.vocabulary = narrow.stat().st_size, model.config.vocab_size
        self.model = llama_cpp.llama_model_load_from_file(bytes(narrow), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.batch = llama_cpp.llama_batch_init(length, 0, 1)

    def logits(self, ids: list[int], start: int = 0, every: bool = False) -> np.ndarray:
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, start + at, 1, 0
            batch.logits[at] = every or at == len(ids) - 1
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits(self.context), (len(ids) if every else 1, self.vocabulary)
        )

    def decode_speed(self, prompt: Tensor, tokens: int) -> float:
        token, start = int(self.logits(prompt.tolist()).argmax()), time.perf_counter()
        for step in range(tokens):
            token = int(self.logits([token], len(prompt) + step).argmax())
        return tokens / (time.perf_counter() - start)
