import sys
from types import ModuleType

import pytest
import torch

from hf_quant_ext.formats import CheckpointError, CompressedCodec, HqqExtCodec
from hf_quant_ext.integrations.vllm import register, shards
from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight


def test_a_vllm_with_other_interfaces_is_left_unharmed(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    register()
    assert caplog.text.count("does not fit this vLLM and is off") == 2


@pytest.mark.parametrize(
    ("writer", "scheme"),
    [
        (CompressedCodec, Scheme(3, 32)),
        (CompressedCodec, Scheme(8, None, 1, "none")),
        (HqqExtCodec, Scheme(4, 32, 1, "float")),
        (HqqExtCodec, Scheme(2, 8, 0)),
    ],
)
def test_each_rank_gets_its_rows_and_columns_of_a_fused_layer(writer, scheme):
    whole = random_weight((56, 128), scheme, torch.float32)
    weight, dense = shards.decode("layer", writer.encode("weight", whole), (56, 128), False), dequantize(whole)
    assert weight.scheme == scheme

    def local(cuts, columns):
        return torch.cat([dequantize(part) for part in shards.local_weights([(weight, cuts)], columns)])

    assert torch.equal(local([shards.Cut(56, 0, 56)], (64, 128)), dense[:, 64:])
    halves = [shards.Cut(36, 18, 36), shards.Cut(20, 10, 20)]
    if scheme.axis == 1:
        assert torch.equal(local(halves, (0, 128)), torch.cat([dense[18:36], dense[46:]]))
    else:
        with pytest.raises(ValueError, match="cannot be split"):
            local(halves, (0, 128))


def test_a_trellis_is_cut_at_its_tiles_and_joined_only_where_its_transforms_agree():
    first, second = (random_weight((128, 128), trellis_scheme(3), torch.float32, seed) for seed in (0, 1))
    for other, count in ((second, 2), (second.replace(column_scales=first.column_scales), 1)):
        decoded = [shards.decode("layer", HqqExtCodec.encode("weight", x), (128, 128), False) for x in (first, other)]
        parts = shards.local_weights([(weight, [shards.Cut(128, 64, 128)]) for weight in decoded], (64, 128))
        expected = torch.cat([dequantize(weight)[64:, 64:] for weight in (first, other)])
        assert len(parts) == count
        torch.testing.assert_close(torch.cat(list(map(dequantize, parts))), expected)
    tensors = HqqExtCodec.encode("weight", first)
    del tensors["weight_tile_scale"]
    with pytest.raises(CheckpointError, match="needs tile_scales"):
        shards.decode("layer", tensors, (128, 128), False)


@pytest.mark.parametrize("name", ["weight", "weight_scale", "weight_zero_point"])
def test_a_missing_tensor_is_an_error(name):
    tensors = HqqExtCodec.encode("weight", random_weight((16, 64), Scheme(4, 32), torch.float32))
    del tensors[name]
    with pytest.raises(CheckpointError, match="layer lacks"):
        shards.decode("layer", tensors, (16, 64), True)
