"""Continuous batching, against the blocks as transformers wrote them."""

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache

import tiny
from decoding import REPLAYED, as_written, note, sharp
from hf_quant_ext.decode.cpu import paging

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="there, attention updates a paged cache"),
]


def answers(model, count):
    """Each sequence crosses into new blocks of the cache, so its slots are not in one run."""
    prompts = [tiny.token_ids(1, 4 + 3 * n, seed=n)[0].tolist() for n in range(count)]
    settings = GenerationConfig(max_new_tokens=24, do_sample=False, eos_token_id=-1)
    pages = ContinuousBatchingConfig(num_blocks=16, block_size=16, max_batch_tokens=64)
    return list(model.generate_batch(prompts, settings, pages, progress_bar=False).values())


def tokens(model, count):
    found = [answer.generated_tokens for answer in answers(model, count)]
    assert list(map(len, found)) == [24] * count
    return found


@pytest.mark.parametrize("count", [1, 3])
def test_blocks_run_on_the_caches_own_memory(count, monkeypatch):
    model, pasts, find = sharp(), [], paging.paged_past_of
    monkeypatch.setattr(
        "hf_quant_ext.decode.cpu.kv_buffers.paged_past_of", lambda *given: pasts.append(find(*given)) or pasts[-1]
    )
    assert tokens(model, count) == tokens(as_written(model), count)
    assert note(model) == REPLAYED and type(pasts[-1]).__name__ == "Pages"


def test_a_sliding_window_is_left_to_the_cache():
    model = sharp(family="mistral", sliding_window=16)
    assert tokens(model, 1) == tokens(as_written(model), 1)
    assert note(model) == REPLAYED


@pytest.mark.parametrize("owner", ["cache", "allocator"])
def test_a_replaced_update_still_runs(owner, monkeypatch):
    from transformers.generation.continuous_batching.cache_allocators.full_attention import FullAttentionCacheAllocator

    kind = PagedAttentionCache if owner == "cache" else FullAttentionCacheAllocator
    model, update = sharp(), kind.update
    before = tokens(model, 1)

    @torch.compiler.disable
    def negating(self, keys, values, *args, **kwargs):
        return update(self, keys, -values, *args, **kwargs)

    monkeypatch.setattr(kind, "update", negating)
    assert before != tokens(model, 1) == tokens(as_written(model), 1)


@pytest.mark.parametrize(
    ("field", "change", "error"),
    [
        ("read", lambda slots: slots + 10**6, "outside the paged cache"),
        ("write", lambda slots: -1 - slots, "outside the paged cache"),
        ("read", lambda slots: slots.int(), "indices do not fit"),
        ("write", lambda slots: slots.repeat(2), "indices do not fit"),
    ],
)
def test_no_bad_index_reaches_the_kernel(field, change, error, monkeypatch):
    def spoiled(call, index, heads):
        pages = paging.paged_past_of(call, index, heads)
        return pages._replace(**{field: change(getattr(pages, field))})

    monkeypatch.setattr("hf_quant_ext.decode.cpu.kv_buffers.paged_past_of", spoiled)
    assert error in answers(sharp(), 1)[0].error
