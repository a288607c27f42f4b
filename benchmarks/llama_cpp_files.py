"""A Llama-shaped model as a GGUF file, and the weights that llama.cpp's own programs round it to."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

_ROTATED = ("q_proj.weight", "k_proj.weight")  # llama.cpp rotates neighbours, where transformers rotates halves


def _gguf_name(model: Any, name: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return names.get_name(name, try_suffixes=(".weight",))


def _add_smollm_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    pieces = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in pieces["merges"]])
    writer.add_add_bos_token(False)


def write_float(model: Any, path: Path, tokenizer: Any) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    _add_smollm_vocabulary(writer, tokenizer)
    for name, weight in model.named_parameters():
        if name.endswith(_ROTATED):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = weight.detach().to(torch.float32 if weight.dim() == 1 else torch.float16)
        writer.add_tensor(_gguf_name(model, name), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rounded(model: Any, tokenizer: Any, programs: Path, kind: str, data: Tensor | None) -> Any:
    """Gives a float32 model the weights of a GGUF file of this kind.

    With `data` there is an importance matrix, every block has that one kind, and the head stays in floating point.
    Without, the file is llama.cpp's default one, head and all.
    """
    with tempfile.TemporaryDirectory() as folder:

        def run(program: str, *arguments: object) -> None:
            subprocess.run([programs / program, *map(str, arguments)], cwd=folder, check=True, capture_output=True)

        write_float(model, Path(folder, "float.gguf"), tokenizer)
        flags: list[str] = []
        if data is not None:
            Path(folder, "text").write_text(tokenizer.decode(data.flatten()), "utf-8")
            window, threads = data.shape[1], torch.get_num_threads()
            run(
                "llama-imatrix",
                "-m",
                "float.gguf",
                "-f",
                "text",
                "-o",
                "importance.gguf",
                "-c",
                window,
                "-t",
                threads,
                "--no-ppl",
            )
            flags = ["--imatrix", "importance.gguf", "--pure", "--token-embedding-type", "f16"]
        run("llama-quantize", *flags, "float.gguf", "out.gguf", kind, torch.get_num_threads())
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(Path(folder, "out.gguf")).tensors}
        for name, weight in model.named_parameters():
            tensor = stored[_gguf_name(model, name)]
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if name.endswith(_ROTATED):
                values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            weight.copy_(values)
    return model
