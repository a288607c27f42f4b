"""Runs in vLLM's environment: FOLDER QUANTIZATION DTYPE RANKS PROMPTS. Prints each prompt's greedy tokens."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    folder, quantization, dtype, ranks, prompts = sys.argv[1:]
    sizes = {
        "max_model_len": 128,
        "kv_cache_memory_bytes": 64 << 20,
        "tensor_parallel_size": int(ranks),
        "gpu_memory_utilization": 0.2,
    }
    llm = LLM(
        folder, quantization=quantization or None, dtype=dtype, enforce_eager=True, skip_tokenizer_init=True, **sizes
    )
    settings = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": ids} for ids in json.loads(prompts)], settings)
    print("\nTOKENS", json.dumps([list(result.outputs[0].token_ids) for result in results]))
