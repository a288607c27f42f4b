"""`--like`, on files that llama.cpp's own converter wrote, run in llama.cpp."""

import json

import gguf
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import exporting
import llama_converter
import llama_programs
import tiny
from exporting import IDS

pytestmark = pytest.mark.skipif(
    llama_programs.PREFIX is None or llama_converter.SOURCE is None, reason="needs LLAMA_CPP and LLAMA_CPP_SOURCE"
)
WIDE = {"vocab_size": exporting.VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
TEXT = tiny.TEXT | WIDE | {"head_dim": 64}
MHA = tiny.MHA | WIDE
MOE = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
HYBRID |= {"linear_value_head_dim": 64, "initializer_range": 0.02}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
SHARED = {"num_experts": 4, "shared_expert_intermediate_size": 64}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_d_ssm": 256, "mamba_chunk_size": 16}
MULTIPLIERS = {"key_multiplier": 0.4, "mlp_multipliers": [0.9, 0.6], "ssm_multipliers": [0.4, 0.3, 0.2, 0.5, 0.4]}
GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
ARCHITECTURES = {
    "llama": TEXT | {"attention_bias": True},
    "smollm3": TEXT,
    "olmo2": TEXT,
    "olmo3": TEXT | {"num_hidden_layers": 4},
    "phi": MHA | {"intermediate_size": 1024},
    "starcoder2": TEXT,
    "cohere": TEXT,
    "gpt2": tiny.FAMILIES["gpt2"][1] | {"vocab_size": exporting.VOCABULARY, "n_embd": 256, "n_ctx": 128},
    "gpt_neox": MHA,
    "bloom": WIDE | {"n_layer": 2, "n_head": 4},
    "falcon": MHA | {"num_kv_heads": 1},
    "mamba": WIDE | {"num_hidden_layers": 2, "intermediate_size": 512, "time_step_rank": 32},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon_h1": TEXT | MAMBA | MULTIPLIERS | {"lm_head_multiplier": 0.3},
    "qwen2_moe": MOE | SHARED,
    "olmoe": MOE | {"num_experts": 4, "num_key_value_heads": 4},
    "glm4_moe": MOE | GROUPS | {"num_nextn_predict_layers": 0},
    "deepseek_v3": MOE | GROUPS | LATENT | {"num_key_value_heads": 4, "head_dim": 32},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": MOE | HYBRID | SHARED,
    "qwen3_5_text": TEXT | HYBRID | {"rope_parameters": MROPE},
    "qwen3_5_moe_text": MOE | HYBRID | SHARED | {"rope_parameters": MROPE},
    "bert": MHA,
}
# The converter reads these under the names of transformers 4.
OLDER_NAMES = {"gpt_neox": {"rotary_pct": 0.25}, "phi": {"partial_rotary_factor": 0.5}, "lfm2": {"block_ff_dim": 256}}


def made(family, folder):
    config = transformers.AutoConfig.for_model(family, **ARCHITECTURES[family])
    model = (transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM).from_config(config)
    tiny.randomize(model)
    model.bfloat16().save_pretrained(folder)
    exporting.tokenizer("gpt-2").save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text()) | OLDER_NAMES.get(family, {})
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def outputs(path, family):
    return llama_programs.embeddings(path, IDS) if family == "bert" else llama_programs.logits(path, IDS)


def distance(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_it_gives_the_float_files_outputs_as_nearly_as_llama_quantize(family, run, tmp_path):
    source, out, theirs = made(family, tmp_path / "model"), tmp_path / "out.gguf", tmp_path / "theirs.gguf"
    like = llama_converter.convert(source, tmp_path / "float.gguf", "--outtype", "f16")
    printed = run("quantize", source, out, "--like", like, "--gguf-type", "Q5_K_M")
    assert "Calibrated on" in printed.out and "lacks" not in printed.out and "warning" not in printed.err
    assert ("no layer's rows: blk.0.attn_k_b" in printed.out) == (family == "deepseek_v3")
    llama_programs.run("llama-quantize", like, theirs, "Q5_K_M", 1)
    expected = outputs(like, family)
    assert distance(outputs(out, family), expected) < 1.2 * distance(outputs(theirs, family), expected) < 0.25
    assert out.stat().st_size == pytest.approx(theirs.stat().st_size, rel=0.03)
    ours, floats = tensors_of(out), tensors_of(like)
    assert list(ours) == list(floats)
    assert all(torch.equal(*(torch.tensor(x[name].data) for x in (ours, floats))) for name in ours if "norm" in name)


def test_a_fine_tune_goes_from_its_adapter(run, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(made("olmo2", tmp_path / "base"), dtype=torch.float32)
    before = base(IDS).logits.detach()
    tuned = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    merged, like, out = tmp_path / "merged", tmp_path / "float.gguf", tmp_path / "out.gguf"
    assert "--to bf16" in run("quantize", adapter, out, "--like", like, status=1).err
    assert "merged into its base" in run("convert", adapter, merged, "--to", "bf16").out
    llama_converter.convert(merged, like, "--outtype", "bf16")
    run("quantize", merged, out, "--like", like, "--gguf-type", "q8_0", "--effort", "fast")
    assert exporting.distance(llama_programs.logits(out, IDS), tuned) < 0.2 * exporting.distance(before, tuned)
    refusal = run("quantize", tmp_path / "base", tmp_path / "base.gguf", "--like", like, status=1).err
    assert "is not this model's" in refusal and "attn_q" in refusal and "attn_k" not in refusal
