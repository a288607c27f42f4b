"""The default calibrates wherever it can, and is loud where a fault or a shortage prevents it."""

import contextlib
import datetime
import errno
import sys
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import tiny
from hf_quant_ext import HqqExtConfig, quantize, summary
from hf_quant_ext.calibration import engine
from hf_quant_ext.calibration.solve.blocks import BlockSolver
from hf_quant_ext.data import chats
from hf_quant_ext.quantization import memory_plan


@contextlib.contextmanager
def failing_in_the_second_block(monkeypatch, error):
    solve = BlockSolver.solve

    def until_the_second(self, block, layers, *more):
        if ".1." in layers[0].name:
            raise error
        return solve(self, block, layers, *more)

    with monkeypatch.context() as patch:
        patch.setattr(BlockSolver, "solve", until_the_second)
        yield


@pytest.mark.parametrize("error", [KeyError("/home/private"), MemoryError(), OSError(errno.ENOSPC, "full")], ids=repr)
def test_the_command_fails_and_then_resumes(error, run, tmp_path, monkeypatch):
    source = tiny.reading_bytes("llama", tmp_path / "float")
    with failing_in_the_second_block(monkeypatch, error):
        run("quantize", source, tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists() and "Resuming" in run("quantize", source, tmp_path / "out").err
    resumed, whole = tiny.load(folder=tmp_path / "out"), tiny.load(HqqExtConfig(), folder=source)
    assert tiny.same_tensors(resumed.state_dict(), whole.state_dict())


def test_only_the_kind_of_failure_is_saved(tmp_path, monkeypatch):
    source = tiny.reading_bytes("llama", tmp_path / "float")
    with (
        failing_in_the_second_block(monkeypatch, RuntimeError("no /home/private/file")),
        pytest.warns(UserWarning, match="Calibration stopped.*/home/private/file"),
    ):
        tiny.load(HqqExtConfig(), folder=source).save_pretrained(tmp_path / "out")
    saved = tiny.contents(tmp_path / "out")
    assert b"it failed after 7 of 14" in saved["README.md"] and not any(b"private" in text for text in saved.values())


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_is_loud(name, run, tmp_path):
    source = tiny.reading_bytes("llama", tmp_path / "float")
    (source / name).write_bytes((source / name).read_bytes()[:100])
    with pytest.warns(UserWarning, match="Calibration stopped: its tokenizer does not load"):
        tiny.load(HqqExtConfig(), folder=source)
    assert "tokenizer" in run("quantize", source, tmp_path / "out", status=1).err


def test_named_templates_without_a_default_give_way_to_plain_text(tmp_path):
    source, tokenizer = tiny.with_outliers("llama", tmp_path), tiny.byte_tokenizer()
    tokenizer.chat_template = dict.fromkeys(["tools", "search"], tokenizer.chat_template)
    tokenizer.save_pretrained(source)
    with tiny.no_warnings():
        assert tiny.is_calibrated(tiny.load(HqqExtConfig(), folder=source))


def test_a_tokenizer_without_an_unknown_token_is_a_reason(tmp_path):
    words = Tokenizer(models.WordLevel({"yes": 0, "no": 1}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tiny.edited(tiny.without_tokenizer(), tmp_path))
    assert "does not know the built-in text" in str(summary(tiny.load(HqqExtConfig(), folder=tmp_path)))


@pytest.mark.oldest
@pytest.mark.parametrize("is_named", [False, True])
def test_a_template_is_given_a_fixed_date(is_named):
    tokenizer = tiny.byte_tokenizer()
    template = """{{ strftime_now('%B %d, %Y') }}|{{ strftime_now( "'%y" ) if strftime_now is defined }}|"""
    template += "{{ messages[0].content }}"
    tokenizer.chat_template = {"default": template, "tool_use": ""} if is_named else template
    assert chats.render([{"role": "user", "content": "Hello"}], tokenizer) == "January 15, 2025|'25|Hello"


@pytest.mark.filterwarnings("error:The chat template refuses")
def test_a_template_that_prints_the_date_gives_the_same_tensors_every_day(tmp_path, monkeypatch):
    source, tokenizer = tiny.with_outliers("llama", tmp_path), tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    tokenizer.save_pretrained(source)
    results = []
    for day in (datetime.datetime(2030, 1, 1), datetime.datetime(2031, 7, 29)):
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda day=day: day))
        results.append(tiny.load(HqqExtConfig(), folder=source))
    assert tiny.is_calibrated(results[0]) and tiny.same_tensors(*(model.state_dict() for model in results))


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": 9000, "pod/memory.current": 8500}),
        ("4:memory:/docker/app", {"memory/memory.limit_in_bytes": 9000, "memory/memory.usage_in_bytes": 8500}),
    ],
)
def test_a_containers_limit_is_seen(groups, files, tmp_path, monkeypatch):
    """The page cache counts as used there, and is free for the taking."""
    stat = {"pod/memory.stat": "anon 7\ninactive_file 500", "memory/memory.stat": "total_inactive_file 500"}
    for name, content in (files | stat | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr("hf_quant_ext.utils.memory._CGROUPS", tmp_path)
    monkeypatch.setattr("hf_quant_ext.utils.memory._OWN_GROUPS", tmp_path / "groups")
    with pytest.warns(UserWarning, match=r"cpu has 1\.0 kB free"):
        tiny.load(HqqExtConfig(), folder=tiny.reading_bytes("llama", tmp_path / "float"))


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS")
def test_a_limit_on_address_space_is_seen_and_is_not_called_damage(tmp_path):
    code = """
import resource, sys, psutil, torch
from safetensors.torch import save_file
from hf_quant_ext.checkpoints.files import Files
from hf_quant_ext.utils.devices import CPU, free_memory
save_file({"large": torch.zeros(50_000_000)}, sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100_000_000, -1))
assert 50_000_000 < free_memory(CPU) <= 100_000_000
try:
    Files([sys.argv[1]])
except Exception as error:
    print(error)
"""
    assert "Too little memory to map" in tiny.python(code, tmp_path / "model.safetensors")


def test_hub_kernels_come_back_after_a_failure(monkeypatch):
    model = SimpleNamespace(use_kernels=True, kernels_mode="inference")
    model.reset_kernels = lambda: setattr(model, "use_kernels", False)
    model.set_use_kernels = lambda on, mode: setattr(model, "use_kernels", on)
    monkeypatch.setattr(engine, "input_device", lambda _: torch.device("cuda"))
    with pytest.raises(MemoryError), engine._without_hub_kernels(model):
        assert not model.use_kernels
        raise MemoryError
    assert model.use_kernels


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_blocks_that_share_keys_and_values_calibrate_in_bfloat16(family, tmp_path):
    sizes = {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 256,
    }
    sharing = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    own = {"laurel_rank": 16, "activation_sparsity_pattern": [0.0] * 4} if family == "gemma3n_text" else {}
    config = AutoConfig.for_model(family, **tiny.TEXT | sizes | sharing | own)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    plain, fast = tiny.load(folder=tmp_path), tiny.load(HqqExtConfig(4, 16, effort="fast"), folder=tmp_path)
    for data in (None, "builtin"):
        model = tiny.load(HqqExtConfig(4, 16, calibration_data=data, calib_size=data and 2), folder=tmp_path)
        assert tiny.is_calibrated(model) and tiny.error(model, plain) < 1.1 * tiny.error(fast, plain)
    assert not [name for name in tiny.schemes(model) if "altup." in name]
    with pytest.warns(UserWarning, match="'embed_tokens_per_layer' in overrides has no effect: it is not a linear"):
        tiny.load(
            HqqExtConfig(4, 16, effort="fast", overrides={"embed_tokens_per_layer": {"nbits": 8}}), folder=tmp_path
        )


def test_rwkv_calibrates_unless_running_it_would_change_its_weights(tmp_path):
    config = AutoConfig.for_model("rwkv", vocab_size=256, hidden_size=64, num_hidden_layers=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    assert tiny.is_calibrated(tiny.load(HqqExtConfig(calib_size=1), folder=tmp_path))
    model = tiny.load(HqqExtConfig(8), folder=tmp_path, rescale_every=1)
    assert "rescales its weights" in str(summary(model))
    plain = tiny.load(folder=tmp_path, rescale_every=1)
    with pytest.warns(UserWarning, match="now floating point"):
        assert tiny.error(tiny.reload(model, tmp_path / "out"), plain) < 0.05


def test_short_of_memory_it_takes_fewer_tokens_and_narrower_panels(monkeypatch):
    source, needs = tiny.source(intermediate_size=2048, num_hidden_layers=1), []
    needed = memory_plan.MemoryPlan.needed
    monkeypatch.setattr(memory_plan.MemoryPlan, "needed", lambda *given: needs.append(needed(*given)) or needs[-1])
    assert "Little memory" not in str(summary(tiny.load(HqqExtConfig(), folder=source)))
    free = int(0.55 * max(needs))
    monkeypatch.setattr(memory_plan, "free_memory", lambda _: free)
    widths, factor = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: widths.append(len(matrix)) or factor(matrix))
    model = tiny.load(HqqExtConfig(), folder=source)
    tokens = model.hf_quantizer.facts["calibration"]["tokens"]
    assert tokens < 2048 and max(widths) <= tokens and "Little memory" in str(summary(model))


@pytest.mark.parametrize("subfolder", ["small", "runs/last"])
def test_a_model_in_memory_finds_the_tokenizer_in_its_subfolder(subfolder, tmp_path):
    tiny.edited(tiny.without_tokenizer(num_hidden_layers=1), tmp_path / "other")
    tiny.edited(tiny.source(), tmp_path / subfolder)
    model = quantize(tiny.load(folder=tmp_path, subfolder=subfolder), HqqExtConfig())
    assert tiny.is_calibrated(model) and tiny.same_tensors(model.state_dict(), tiny.load(HqqExtConfig()).state_dict())
