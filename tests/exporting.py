"""Tiny models with real kinds of tokenizer, whose logits depend on every setting that an export must carry."""

import json
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy
import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import tiny
from hf_quant_ext.checkpoints import folders
from hf_quant_ext.exporters import GgufExporter

VOCABULARY = 768
TEXTS = [
    "Hello, world! It's what they'LL say: the naïve café in São Paulo, größer als Köln.",
    "日本語のテキストと中文字符、한국어 🙂",
    "In 1997, 3.14159 + 12345678 =  42;   x1  2",
    "def f(x):\n\tif x:\n        return  x \r\n\n\n  end/\n ",
    "<end>camelCaseWord and HTTPServer<end>",
]
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_4O = _TEKKEN.replace("+|[^", f"+{_CONTRACTIONS}?|[^").replace(r"*|\p{N}|", f"*{_CONTRACTIONS}?" + r"|\p{N}{1,3}|")
_CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+"]
SPLITS = {
    "llama-bpe": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
    "tekken": _TEKKEN,
    "gpt-4o": _GPT_4O,
}
TOKENIZERS = ["gpt-2", "smollm", *SPLITS, "deepseek-coder", "sentencepiece", "gemma"]
_FOLDER = tempfile.TemporaryDirectory()
_GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
_GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_NO_WINDOW = {"sliding_window": None}
SETTINGS = {
    "llama": {},
    "mistral": _NO_WINDOW | {"head_dim": 32},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6},
    "phi3": {},
    "granite": _GRANITE,
    "mixtral": _NO_WINDOW | {"head_dim": 16},  # without which transformers cannot scale its rope
    "qwen3_moe": {"norm_topk_prob": True},
    "granitemoe": _GRANITE,
}


@cache
def tokenizer(kind):
    """Its merges are learnt from whole lines, so that they join what another splitter would part."""
    learner, marks = Tokenizer(models.BPE()), ["<unk>", "<start>", "<end>"]
    is_bytes = kind not in ("sentencepiece", "gemma")
    if is_bytes:
        learner.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet, texts = as_bytes.alphabet(), TEXTS
    else:
        learner.normalizer = normalizers.Replace(" ", "\u2581")
        alphabet, texts = [], TEXTS[:1] + TEXTS[2:4]
        marks += [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [text[start : start + size] for text in texts for size in (2, 3, 5) for start in range(len(text))]
    options = {"special_tokens": marks, "initial_alphabet": alphabet, "show_progress": False}
    learner.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=VOCABULARY - 8, **options))
    learnt = json.loads(learner.to_str())["model"]
    options = {"byte_fallback": not is_bytes, "ignore_merges": kind in ("llama-bpe", "tekken")}
    made = Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"])), **options))
    if kind in SPLITS:
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLITS[kind]), "isolated"), as_bytes])
    elif kind == "deepseek-coder":
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _CODER]
        made.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.Digits(individual_digits=True), as_bytes])
    elif is_bytes:
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        made.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    else:
        prefix = [normalizers.Prepend("\u2581")] * (kind == "sentencepiece")
        made.normalizer = normalizers.Sequence([*prefix, learner.normalizer])
    made.decoder = decoders.ByteLevel() if is_bytes else decoders.ByteFallback()
    if kind in ("llama-bpe", "sentencepiece", "gemma"):
        made.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<start>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=made, chat_template=CHAT, **names)


def with_only_sentencepiece(folder):
    """The tokenizer gives way to a `tokenizer.model`, as the first Llamas and Mistrals had."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    settings = {"model_type": "bpe", "vocab_size": 360, "byte_fallback": True}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (folder / "tokenizer.model").open("wb") as file:
        lines = iter(TEXTS[:1] + TEXTS[2:4])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **settings)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": true}')


def source(family="llama", kind="gpt-2", **changes):
    """With weights so large that attention is sharp, and a wrong rotation or window shows."""
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.12, "max_position_embeddings": 512}
    settings |= SETTINGS.get(family, {}) | changes
    folder = tiny.edited(tiny.made(family, settings), Path(tempfile.mkdtemp(dir=_FOLDER.name)))
    tokenizer(kind).save_pretrained(folder)
    return folder


def saved(config, folder, family="llama", kind="gpt-2", **changes):
    """A quantized checkpoint, and its model on the reference kernels."""
    config.backend = "reference"
    # Under SDPA, transformers 5.17 leaves out Gemma 2's cap on attention scores.
    model = tiny.load(config, family, source(family, kind, **changes), attn_implementation="eager")
    model.save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return model


def float_gguf(folder, path):
    model = folders.load(folder)
    GgufExporter(model, folder, False).write(model, path, "float", requantize=False)
    return path


def values_in(path):
    return {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}


def rewritten(plain, path, change=None, dtype=numpy.float16, **options):
    reader, values = gguf.GGUFReader(plain), values_in(plain)
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    if change:
        change(values)
    for name, tensor in values.items():
        writer.add_tensor(name, tensor.contiguous().numpy().astype(dtype if tensor.dim() > 1 else numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rearranged_template(source, folder):
    """One layer has its columns moved, and another is transposed."""

    def change(values):
        down, output = "blk.0.ffn_down.weight", "blk.0.attn_output.weight"
        values[down], values[output] = values[down].roll(5, 1), values[output].T

    return rewritten(float_gguf(source, folder / "plain.gguf"), folder / "float.gguf", change)


def largest_error(path, template):
    found, wanted = values_in(path), values_in(template)
    return max(float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted)


IDS = tiny.token_ids(2, 40)


@torch.no_grad()
def distance(found, model, ids=IDS):
    """Of the usual token. Rounding may send a few to other experts."""
    expected = model(ids).logits.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def mlx_logits(folder, ids=IDS):
    tiny.needs("mlx_lm")
    import mlx.core
    from mlx_lm.utils import load_model

    out = load_model(folder)[0](mlx.core.array(ids.numpy()))
    return torch.tensor(numpy.array(out.astype(mlx.core.float32)))
