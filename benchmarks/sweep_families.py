"""Takes a shrunken random model of every causal-LM family in transformers through quantize, run, save and reload.

The model is in bfloat16 and has a tokenizer, so that the default calibrates it.
It then decodes with replayed blocks and with the blocks as written, and compares the two.
"""

import sys
import tempfile
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common import byte_tokenizer, load
from hf_quant_ext import HqqExtConfig, decode, summary

SIZES = {
    64: "hidden_size d_model n_embd emb_dim hidden_dim moe_intermediate_size embedding_size "
    "word_embed_proj_dim q_lora_rank",
    128: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff "
    "shared_expert_intermediate_size ffn_hidden_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    16: "head_dim v_head_dim global_head_dim hidden_size_per_layer_input",
    32: "kv_lora_rank",
    512: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
IDS = torch.arange(3, 19).view(2, 8)


def shrunk(settings: dict[str, Any], keep_depth: bool) -> dict[str, Any]:
    layers, small = None if keep_depth else settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value, keep_depth)
        elif name == "head_dim" and "qk_rope_head_dim" in settings:
            value = SMALL["qk_rope_head_dim"]
        elif keep_depth and "layer" in name and "per_layer" not in name:
            pass
        elif name in SMALL and (type(value) is int or (keep_depth and value is None)):
            value = SMALL[name]
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        small[name] = value
    return small


def build(family: str, folder: str, keep_depth: bool = False) -> torch.Tensor:
    default = AutoConfig.for_model(family)
    config = type(default).from_dict(shrunk(default.to_dict(), keep_depth))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 40e6:
            raise ValueError("too large")
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    logits = load(folder)(IDS, use_cache=False).logits.float()
    if not logits.isfinite().all():
        raise ValueError("not finite")
    return logits


def check(folder: str, expected: torch.Tensor) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(folder, HqqExtConfig(8, 32, backend="reference", calib_size=1))
    assert summary(model).notes[0].startswith("Calibrated on"), [summary(model).notes[0], *(w.message for w in caught)]
    logits = model(IDS, use_cache=False).logits
    # The median, as a token that is near a tie may go to another expert.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1, "it is far from the float model"
    model.save_pretrained(f"{folder}/out")
    again = load(f"{folder}/out", HqqExtConfig(backend="reference"))
    assert torch.equal(again(IDS, use_cache=False).logits, logits), "it reloads with another output"
    coverage = [str(w.message) for w in caught if "% of this model" in str(w.message)]
    return f"passed with a warning: {coverage[0]}" if coverage else "passed"


def check_replay(folder: str) -> str:
    model, plain = (load(f"{folder}/out", dtype=torch.float32) for _ in range(2))
    decode.remove(plain)
    options = {"max_new_tokens": 2, "eos_token_id": 1 << 30, "output_logits": True, "return_dict_in_generate": True}
    try:
        expected = plain.generate(IDS, do_sample=False, **options).logits[1]
    except Exception:
        return "does not generate at this size"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A recording|.* decodes more slowly")
        found = model.generate(IDS, do_sample=False, **options).logits[1]
    assert (found - expected).norm() <= 0.02 * expected.norm(), "it decodes otherwise when replayed"
    replayed = ["were replayed" in note for note in decode.notes(model)]
    return "not replayed" if not any(replayed) else "replayed" if all(replayed) else "partly replayed"


def main() -> None:
    transformers.utils.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    outcomes: Counter[str] = Counter()
    decoding: Counter[str] = Counter()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                try:
                    expected = build(family, folder)
                except Exception:  # some families tie other settings to their depth
                    expected = build(family, folder, keep_depth=True)
            except Exception:
                outcome = "not tried: the float model does not run at this size"
            else:
                try:
                    outcome = check(folder, expected)
                    decoding[check_replay(folder)] += 1
                except Exception as error:
                    outcome = f"FAILED: {error!r}"
        outcomes[outcome.split(":")[0]] += 1
        if outcome != "passed":
            print(f"{family}: {outcome[:300]}", flush=True)
    print(dict(outcomes), dict(decoding), sep="\n")
    sys.exit(bool(outcomes["FAILED"]))


if __name__ == "__main__":
    main()
