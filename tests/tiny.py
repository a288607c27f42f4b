"""Tiny random models of real architectures, and the steps that many tests share."""

import contextlib
import copy
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

import hf_quant_ext

DATA = Path(__file__).parent / "data"
_FOLDER = tempfile.TemporaryDirectory()

TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MHA = {name: value for name, value in TEXT.items() if name != "num_key_value_heads"}
MOE = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
PICTURE = VISION | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 256, "d_model": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
BART = SEQ2SEQ | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 128))
}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
IMAGE_TOKEN = 255

CAUSAL, SEEING, ENCODER, TWO_SIDED = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModel",
    "AutoModelForSeq2SeqLM",
)
FAMILIES = {
    "llama": (CAUSAL, TEXT | {"attention_bias": True, "mlp_bias": True}),
    "mistral": (CAUSAL, TEXT),
    "qwen2": (CAUSAL, TEXT),
    "qwen3": (CAUSAL, TEXT | {"head_dim": 16}),
    "gemma": (CAUSAL, TEXT | {"head_dim": 16}),
    "gemma2": (CAUSAL, TEXT | {"head_dim": 16}),
    "gemma3_text": (CAUSAL, TEXT | {"head_dim": 16}),
    "phi": (CAUSAL, TEXT),
    "phi3": (CAUSAL, TEXT),
    "olmo2": (CAUSAL, TEXT),
    "cohere": (CAUSAL, TEXT),
    "starcoder2": (CAUSAL, TEXT),
    "gpt2": (
        CAUSAL,
        {
            "vocab_size": 256,
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 128,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "gpt_neox": (CAUSAL, MHA),
    "opt": (CAUSAL, MHA | {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "falcon": (
        CAUSAL,
        {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "bias": True},
    ),
    "bloom": (CAUSAL, {"vocab_size": 256, "hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "mamba": (
        CAUSAL,
        {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "time_step_rank": 32},
    ),
    "mixtral": (CAUSAL, TEXT | {"num_local_experts": 4}),
    "qwen2_moe": (CAUSAL, MOE | {"num_experts": 4, "shared_expert_intermediate_size": 128}),
    "qwen3_moe": (CAUSAL, MOE | {"num_experts": 4, "head_dim": 16}),
    "granitemoe": (CAUSAL, TEXT | {"num_local_experts": 4}),
    "olmoe": (CAUSAL, TEXT | {"num_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": (
        CAUSAL,
        MOE
        | LATENT
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "gpt_oss": (CAUSAL, TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    "granite": (CAUSAL, TEXT),
    "llama4_text": (CAUSAL, TEXT | {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 128}),
    "llava": (
        SEEING,
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": PICTURE | {"model_type": "clip_vision_model"},
            "image_token_id": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
    "smolvlm": (
        SEEING,
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": PICTURE,
            "image_token_id": IMAGE_TOKEN,
            "scale_factor": 1,
            "pad_token_id": 0,
        },
    ),
    "gemma3": (
        SEEING,
        {
            "text_config": TEXT | {"head_dim": 16},
            "vision_config": PICTURE,
            "image_token_index": IMAGE_TOKEN,
            "mm_tokens_per_image": 4,
        },
    ),
    "qwen2_5_vl": (
        SEEING,
        {
            "text_config": TEXT
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
            "vision_config": {
                "depth": 1,
                "hidden_size": 64,
                "intermediate_size": 128,
                "num_heads": 4,
                "out_hidden_size": 64,
            },
        },
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        BART
        | {"num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 64, "begin_suppress_tokens": None},
    ),
    "t5": (TWO_SIDED, SEQ2SEQ | {"d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}),
    "bart": (TWO_SIDED, BART),
    "bert": (ENCODER, MHA),
    "vit": (ENCODER, PICTURE),
    "clip": (ENCODER, {"text_config": MHA, "vision_config": PICTURE, "projection_dim": 64}),
    "siglip_vision_model": (ENCODER, PICTURE),
}


def auto(family):
    return getattr(transformers, FAMILIES[family][0])


def randomize(model):
    """Biases start at 0 and norms at 1, which hides their loss."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("bias"):
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif not parameter.any():
            parameter.data.normal_(std=0.02)


@cache
def source(family="llama", **changes):
    """The folder of a float model, made once. It has a tokenizer, so the default calibrates as it does for users."""
    folder = made(family, changes)
    byte_tokenizer().save_pretrained(folder)
    return folder


@cache
def without_tokenizer(family="llama", **changes):
    return made(family, changes)


def made(family, changes):
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = {name: dict(v) if isinstance(v, dict) else v for name, v in (FAMILIES[family][1] | changes).items()}
        model = auto(family).from_config(AutoConfig.for_model(family, **settings))
        randomize(model)
    model.save_pretrained(folder)
    return folder


def tokenizer(shift=0):
    """Its words are w0, w1 and so on. Its chat template writes w9 before each turn, and w8 at the end."""
    special = {2: "<end>", IMAGE_TOKEN: "<image>"}
    words = Tokenizer(models.WordLevel({special.get(n, f"w{n + shift}"): n for n in range(256)}, f"w{3 + shift}"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w9 {{ m.content }} {% endfor %}w8"
    marks = {"eos_token": "<end>", "extra_special_tokens": {"image_token": "<image>"}}
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **marks)


def with_tokenizer(family, folder, shift=0):
    tokenizer(shift).save_pretrained(edited(without_tokenizer(family), folder))
    (folder / "LICENSE").write_text("Terms.")
    return folder


def byte_tokenizer():
    """It reads any text, a byte at a time. UTF-8 has no byte 255, so that one starts a sample."""
    letters = bytes_to_unicode()
    spelling = Tokenizer(models.BPE({letters[n]: n for n in range(255)} | {"<start>": 255}, []))
    spelling.pre_tokenizer, spelling.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    spelling.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 255)])
    template = "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=spelling, chat_template=template, bos_token="<start>")


def with_outliers(family, folder, **changes):
    """A few huge channels in each norm's gain, as trained models have."""

    def change(tensors):
        for key, tensor in tensors.items():
            if tensor.dim() == 1 and key.endswith("weight") and ("norm" in key or "ln_" in key) and len(tensor) == 64:
                tensor[[5, 41]] *= 12

    return edited(without_tokenizer(family, **changes), folder, tensors=change)


def reading_bytes(family, folder, **changes):
    """A model that can be calibrated on the built-in text."""
    byte_tokenizer().save_pretrained(with_outliers(family, folder, **changes))
    return folder


def save_processor(kind, folder, **parts):
    getattr(transformers, kind)(tokenizer=tokenizer(), **parts).save_pretrained(folder)


def load(config=None, family="llama", folder=None, **options):
    given = {} if config is None else {"quantization_config": config}
    return auto(family).from_pretrained(folder or source(family), **given, **options)


def reload(model, folder, family="llama", **options):
    model.save_pretrained(folder)
    return load(None, family, folder, **options)


def token_ids(rows=2, length=12, seed=0):
    return torch.randint(3, 250, (rows, length), generator=torch.Generator().manual_seed(seed))


def inputs(model, seed=0):
    kind, ids, generator = model.config.model_type, token_ids(seed=seed), torch.Generator().manual_seed(seed)
    pixels = torch.randn(2, 3, 16, 16, generator=generator).to(model.dtype)
    if kind in ("vit", "siglip_vision_model"):
        return {"pixel_values": pixels}
    if kind in ("llava", "smolvlm", "gemma3"):
        ids[:, 1:5] = IMAGE_TOKEN
        return {"input_ids": ids, "pixel_values": pixels[:, None] if kind == "smolvlm" else pixels}
    if kind == "clip":
        return {"input_ids": ids, "pixel_values": pixels}
    if kind == "whisper":
        return {"input_features": torch.randn(2, 8, 32, generator=generator).to(model.dtype), "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def output(model, seed=0):
    device = "cuda" if model.device.type == "cuda" else "cpu"
    result = model(**{name: value.to(device) for name, value in inputs(model, seed).items()})
    return (result.text_embeds if model.config.model_type == "clip" else result[0]).float().cpu()


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def error(model, plain):
    return distance(output(model), output(plain))


def share_lost(model, plain, part=""):
    """The model's error, over what it would be if its quantized layers with `part` in their names were all zero.

    A tiny random model's output comes mostly from its embedding, so an error that looks small may be the whole of it.
    """
    zeroed, expected = copy.deepcopy(model), output(plain)
    for name, parameter in zeroed.named_parameters():
        if name.endswith("weight_scale") and part in name:
            parameter.data = torch.zeros_like(parameter)
    return distance(output(model), expected) / distance(output(zeroed), expected)


def schemes(model):
    return {layer.name: layer.scheme for layer in hf_quant_ext.summary(model).layers if layer.scheme}


def is_calibrated(model):
    return any(note.startswith("Calibrated on") for note in hf_quant_ext.summary(model).notes)


def stored(folder):
    return {
        key: tensor
        for path in sorted(Path(folder).glob("model*.safetensors"))
        for key, tensor in load_file(path).items()
    }


def weight_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_tensors(one, other):
    def content(tensor):
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()

    return one.keys() == other.keys() and all(content(one[key]) == content(other[key]) for key in one)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def python(code, *arguments, **options):
    """Runs `code` in a new process, which has imported nothing of ours."""
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def needs(package):
    """Skips a test whose oracle is not installed. CI installs them all, so there it fails."""
    if importlib.util.find_spec(package) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"its oracle, {package}, is not installed")


def autoawq_layer(version):
    """autoawq's linear layer. Its package's `__init__` is passed over, as it needs transformers 4."""
    needs("awq")
    spec = importlib.util.find_spec("awq")
    sys.modules.setdefault("awq", importlib.util.module_from_spec(spec))
    module = importlib.import_module(f"awq.modules.linear.{version.lower()}")
    module.TRITON_AVAILABLE = False
    return getattr(module, f"WQLinear_{version.upper()}")


def edited(source, folder, config=None, tensors=None):
    """A copy of a checkpoint, after `config` and `tensors` have changed its quantization_config and its tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings.setdefault("quantization_config", {}))
        (folder / "config.json").write_text(json.dumps(settings))
    if tensors:
        found = stored(source)
        tensors(found)
        save_file({key: tensor.contiguous() for key, tensor in found.items()}, folder / "model.safetensors")
    return folder


def slow(*arguments):
    """A case of a long test, that only `pytest -m slow` runs."""
    return pytest.param(*arguments, marks=pytest.mark.slow)
