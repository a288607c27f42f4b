"""Replay must be as safe as the code that it stands in for."""

import copy
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.utils import _python_dispatch
from transformers import DynamicCache
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import replay_trials
import tiny
from decoding import REPLAYED, as_written, block, decode, note, sharp
from hf_quant_ext import HqqExtConfig, summary
from hf_quant_kernels.cpu import native
from hf_quant_kernels.replay.assembler import Assembler
from hf_quant_kernels.replay.program import Attention

pytestmark = pytest.mark.usefixtures("no_gradients")


def halved_values(update):
    return lambda self, keys, values, *args, **kwargs: update(self, keys, values / 2, *args, **kwargs)


PATCHES = {
    "silu, by torch's own relu": (F, "silu", lambda _: F.relu),
    "silu": (F, "silu", lambda silu: lambda x, **_: -silu(x)),
    "rsqrt": (torch, "rsqrt", lambda _: torch.sigmoid),
    "a tensor's method": (torch.Tensor, "pow", lambda _: lambda x, power: x.abs()),
    "attention": (F, "scaled_dot_product_attention", lambda plain: lambda q, *a, **k: plain(-q, *a, **k)),
    "a layer's update": (DynamicLayer, "update", halved_values),
    "the cache's update": (Cache, "update", halved_values),
}


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patched_function_is_followed_and_so_is_its_return(name, early, monkeypatch):
    model, (owner, attribute, wrap) = sharp(), PATCHES[name]
    plain = as_written(model)
    before = decode(plain if early else model)
    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, wrap(getattr(owner, attribute)))
        expected = decode(plain)
        assert tiny.distance(decode(model), expected) < 0.01 < 0.1 < tiny.distance(before, expected)
    assert tiny.distance(decode(model), before) < 0.01 and note(model) == REPLAYED


@pytest.mark.parametrize("change", ["lower rank", "transposed", "one value for all"])
def test_a_tensor_that_changes_at_the_same_address_is_followed(change):
    settings = LoraConfig(r=64, lora_alpha=256, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(sharp(), settings).eval()
    before, layer = decode(model), block(model.base_model.model)
    first, second = (part["default"].weight for part in (layer.mlp.down_proj.lora_A, layer.mlp.down_proj.lora_B))
    if change == "lower rank":
        first.data, second.data = first.data[:2], second.data[:, :2]
    elif change == "transposed":
        second.data = second.data.T
    else:
        norm = layer.post_attention_layernorm.weight
        norm.data = norm.data[:1].expand(64)
    expected = decode(as_written(model))
    assert tiny.distance(decode(model), expected) < 0.01 < 0.05 < tiny.distance(before, expected)


def test_a_layer_that_is_cut_short_is_followed():
    layer, x = tiny.load(HqqExtConfig(8, lm_head_bits=8)).lm_head, torch.randn(1, 64)
    whole = [layer(x) for _ in range(2)][1]
    for parameter in layer.parameters():
        parameter.data = parameter.data[:32]
    assert torch.equal(layer(x), whole[:, :32])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [0.9, 1.1, 2])
@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_a_wrong_attention_scale_passes_in_no_block(factor, spread, dtype, monkeypatch):
    """Whether the model's own attention is almost even, or almost all on one token."""
    attend, model = (
        Assembler.attend,
        tiny.load(HqqExtConfig(effort="fast"), folder=tiny.source(initializer_range=spread), dtype=dtype),
    )
    monkeypatch.setattr(Assembler, "attend", lambda self, *given: attend(self, *given[:3], factor * given[3]))
    with pytest.warns(UserWarning, match="differs from the block itself"):
        decode(model, steps=1)
    assert summary(model).notes == [
        "For the last token, 2 of 2 blocks ran in Python, which is slower. For each, its recording gave other results."
    ]


def test_the_check_fills_a_cache_as_decoding_does(monkeypatch):

    describe, model = Attention.describe, sharp()

    def one_slot_early(*given):
        *before, empty, read, write, tokens, slots, key_scale, value_scale = describe(*given)
        return *before, empty - 1, read, write, tokens, slots, key_scale, value_scale

    monkeypatch.setattr(Attention, "describe", one_slot_early)
    with pytest.warns(UserWarning, match="differs from the block itself"):
        assert torch.equal(decode(model), decode(as_written(model)))


@pytest.mark.parametrize("option", [{"temperature": 2.0}, {"new_switch": True}])
def test_an_attention_option_that_is_not_known_is_refused(option):
    model = sharp()
    decode(model, **option)
    assert f"its attention takes {next(iter(option))}" in note(model)


def test_a_window_of_one_token():
    model = sharp(family="mistral", sliding_window=1)
    assert tiny.distance(decode(model), decode(as_written(model))) < 0.01


def test_c_refuses_a_cache_with_no_memory():
    with pytest.raises(ValueError, match="nothing to attend to"):
        native.extension.run(((b"", (), 0, (0,) * 24 + (1, 0) + (0,) * 6),), 1, 0)


def test_random_configs_and_changes_to_the_cache():
    assert sum(map(replay_trials.trial, range(40))) >= 15


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def at_once(*jobs):
    gate = threading.Barrier(len(jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(torch.no_grad()(lambda job: (gate.wait(), job())[1]), jobs))


@pytest.mark.usefixtures("eager_switching")
def test_threads_may_copy_and_read_one_cache():
    model = sharp()
    decode(model, expected := DynamicCache(config=model.config))
    for _ in range(30):
        decode(model, cache := DynamicCache(config=model.config))
        state = [(type(layer), dict(vars(layer))) for layer in cache.layers]
        copies = at_once(*[functools.partial(copy.deepcopy, cache)] * 4)
        assert [(type(layer), vars(layer)) for layer in cache.layers] == state
        reads = [lambda cache=cache: cache.layers[1].keys, lambda cache=cache: copy.deepcopy(cache).layers[1].keys]
        *keys, length = at_once(*reads * 2, cache.get_seq_length)
        keys += [twin.layers[1].keys for twin in copies]
        assert length == 9 and all(torch.equal(found, expected.layers[1].keys) for found in keys)


def torchs_state():
    flags = {name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")}
    return flags, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(), sys.getprofile()


@pytest.mark.usefixtures("eager_switching")
def test_threads_that_record_at_once_leave_torch_as_it_was():
    model, before = sharp(), torchs_state()
    for _ in range(3):
        at_once(*[functools.partial(decode, copy.deepcopy(model), steps=1) for _ in range(4)])
        assert torchs_state() == before


@pytest.mark.parametrize("calls", [1, 2, 9])
def test_an_interrupt_while_recording_leaves_torch_as_it_was(calls, monkeypatch):
    """It falls just as one of our modes is to be left."""
    from hf_quant_kernels.replay.recorder import Recorder

    model, before, leave, seen = sharp(), torchs_state(), Recorder.__exit__, []

    def interrupted(self, *exception):
        seen.append(self)
        if len(seen) == calls:
            raise KeyboardInterrupt
        return leave(self, *exception)

    monkeypatch.setattr(Recorder, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decode(model)
    assert torchs_state() == before
    assert tiny.distance(decode(model), decode(as_written(model))) < 0.01 and note(model) == REPLAYED


@pytest.mark.parametrize("switch", ["0", "1"])
def test_without_a_private_name_replay_is_off_and_quantizing_goes_on(switch, monkeypatch):
    from transformers.utils import output_capturing

    expected = decode(as_written(sharp()))
    monkeypatch.setenv("HF_QUANT_EXT_REPLAY", switch)
    for name in ("models", "step", "arguments"):
        monkeypatch.delitem(sys.modules, f"hf_quant_ext.decode.{name}")
        monkeypatch.delattr(f"hf_quant_ext.decode.{name}")
    with monkeypatch.context() as patch:
        patch.delattr(output_capturing, "_active_collector")
        with (
            pytest.warns(UserWarning, match="Replay is off.*_active_collector") if switch == "1" else tiny.no_warnings()
        ):
            model = sharp()
    assert torch.equal(decode(model), expected)
    assert ("_active_collector" in str(summary(model))) == (switch == "1")


def test_nothing_imports_replays_modules_before_a_model_needs_them():
    code = "import sys, hf_quant_ext; hf_quant_ext.HqqExtConfig(); print('hf_quant_ext.decode.step' in sys.modules)"
    assert tiny.python(code) == "False\n"


def test_a_change_that_shows_only_while_decoding_turns_replay_off(monkeypatch):
    model = sharp()
    expected, functions = decode(as_written(model)), dict(ALL_ATTENTION_FUNCTIONS)
    interface = type("Interface", (dict,), {"get_interface": lambda self, name, default: self[name]})(functions)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.ALL_ATTENTION_FUNCTIONS", interface)
    assert torch.equal(decode(model), expected)
    assert "does not fit this transformers" in note(model)
