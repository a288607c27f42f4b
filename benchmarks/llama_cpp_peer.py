"""A model in llama.cpp's Q4_0, made by llama.cpp's own quantizer. It is fed token ids directly."""

import ctypes
import itertools
import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from common import write_float_gguf


@llama_cpp.llama_log_callback
def _quiet(level: int, text: bytes, data: Any) -> None:
    pass


class Peer:
    def __init__(self, name: str, folder: Path, length: int, sequences: int) -> None:
        llama_cpp.llama_log_set(_quiet, None)
        llama_cpp.llama_backend_init()
        wide, narrow = folder / "f16.gguf", folder / "q4_0.gguf"
        write_float_gguf(name, wide)
        wanted = llama_cpp.llama_model_quantize_default_params()
        wanted.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(wanted)):
            raise RuntimeError("llama.cpp could not quantize the model")
        wide.unlink()
        self.bytes = narrow.stat().st_size
        self.model = llama_cpp.llama_model_load_from_file(bytes(narrow), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = length * sequences, length * sequences, sequences
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.batch = llama_cpp.llama_batch_init(length * sequences, 0, 1)

    def logits(self, rows: list[list[int]], start: int = 0, every: bool = False) -> np.ndarray:
        """Of each sequence's last token, or of `every` token."""
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
            llama_cpp.llama_set_n_threads(self.context, torch.get_num_threads(), torch.get_num_threads())
        batch, length = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * length
        for at, token in enumerate(itertools.chain.from_iterable(rows)):
            sequence, place = divmod(at, length)
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, start + place, 1, sequence
            batch.logits[at] = every or place == length - 1
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = batch.n_tokens if every else len(rows), self.vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)

    def decode_speed(self, prompts: Tensor, tokens: int) -> float:
        """Steps a second."""
        logits, start = self.logits(prompts.tolist()), time.perf_counter()
        for step in range(tokens):
            logits = self.logits(logits.argmax(1)[:, None].tolist(), prompts.shape[1] + step)
        return tokens / (time.perf_counter() - start)
