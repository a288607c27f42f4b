"""Where float weights wait, what a map leaves free, and which maps are refused."""

import shutil
import tempfile

import pytest
import torch
import transformers.core_model_loading as loader

import exporting
import hf_quant_ext
import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.algorithms.grid import Grid
from hf_quant_ext.quantization.memory_plan import MemoryPlan
from hf_quant_kernels import Scheme, gptq

pytestmark = pytest.mark.gpu

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
DATA = tiny.token_ids(3, 16, seed=1).tolist()
PARTS = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
DEEP = {"num_hidden_layers": 8}


@pytest.fixture
def no_room_for_floats(monkeypatch):
    monkeypatch.setattr(MemoryPlan, "devices_that_hold_floats", lambda *_: set())


@pytest.fixture
def reads_nothing(monkeypatch):
    monkeypatch.setattr(loader, "_materialize_copy", lambda *_: pytest.fail("a weight was read"))


def float_bytes(folder):
    return sum(tensor.nbytes for tensor in tiny.stored(folder).values())


def saved(model, folder):
    model.save_pretrained(folder)
    return tiny.stored(folder)


@pytest.mark.parametrize(
    ("family", "dtype", "config"),
    [
        ("llama", torch.float32, HqqExtConfig(target_bits=4, calibration_data=[DATA[0][:4]], backend="reference")),
        # Cast or merged, and so not what the checkpoint holds.
        ("llama", torch.float16, W8A8ExtConfig(weight_granularity="tensor", backend="reference")),
        ("mixtral", torch.float32, W8A8ExtConfig(weight_granularity="tensor", backend="reference")),
    ],
    ids=["mapped", "cast", "merged"],
)
def test_floats_that_do_not_fit_take_no_host_memory(simulated, family, dtype, config, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tiny.source(family, **DEEP)
    with simulated() as sim:
        resident = saved(tiny.load(config, family, folder, device_map="cuda", dtype=dtype), tmp_path / "resident")
    size = float_bytes(folder) * dtype.itemsize / 4
    assert sim.moved["cpu", "cuda"] < 1.3 * float_bytes(folder)
    monkeypatch.setattr(MemoryPlan, "devices_that_hold_floats", lambda *_: set())
    with simulated() as sim:
        model = tiny.load(config, family, folder, device_map="cuda", dtype=dtype)
        assert sim.peak[CPU] < size / 5
        assert tiny.same_tensors(saved(model, tmp_path / "streamed"), resident)
    assert not list(tmp_path.glob("hf-quant-ext-*"))


def test_the_host_holds_one_blocks_inputs_and_the_embeddings(simulated):
    data = tiny.token_ids(64, 128)
    config = W8A8ExtConfig(calibration_data=data, modules_to_not_convert="mlp", backend="reference")
    with simulated() as sim:
        tiny.load(config, folder=tiny.source(num_hidden_layers=3), device_map="cuda")
    one_set = data.numel() * tiny.TEXT["hidden_size"] * 4
    assert 2 * one_set < sim.peak[CPU] < 2.6 * one_set


def test_a_full_disk_is_said_and_costs_only_memory(simulated, no_room_for_floats, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
    with simulated(), pytest.warns(UserWarning, match="TMPDIR can name a larger disk") as caught:
        assert tiny.schemes(tiny.load(HqqExtConfig(calibration_data=DATA), "mixtral", device_map="cuda"))
    assert sum("TMPDIR" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    "settings", [{"calibration_data": "self", "calib_size": 2}, {"target_bits": 4, "calibration_data": DATA}]
)
def test_mamba_calibrates_wherever_its_floats_wait(gpus, settings, monkeypatch, tmp_path, recwarn):
    monkeypatch.setattr("hf_quant_ext.data.samples.clamp_seq_len", lambda model, wanted: 8)
    config = HqqExtConfig(group_size=32, **settings)
    with gpus():
        resident = saved(tiny.load(config, "mamba", device_map="cuda"), tmp_path / "resident")
        assert not any("for each token" in str(warning.message) for warning in recwarn)
        monkeypatch.setattr(MemoryPlan, "devices_that_hold_floats", lambda *_: set())
        streamed = saved(tiny.load(config, "mamba", device_map="cuda"), tmp_path / "streamed")
    assert tiny.same_tensors(streamed, resident)
    slow = [
        warning for warning in recwarn if "A file of text as calibration_data is much quicker" in str(warning.message)
    ]
    assert len(slow) == ("calib_size" in settings)


def test_the_seed_decides_the_text_and_leaves_the_generators_alone(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr("hf_quant_ext.data.samples.clamp_seq_len", lambda model, wanted: 8)
    with gpus():
        runs = []
        for number, seed in enumerate((0, 0, 1)):
            torch.manual_seed(number)
            model = tiny.load(HqqExtConfig(calibration_data="self", calib_size=2, seed=seed), device_map="cuda")
            runs.append(saved(model, tmp_path / str(number)))
    assert tiny.same_tensors(runs[0], runs[1]) and not tiny.same_tensors(runs[0], runs[2])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_auto_leaves_room_for_calibration(simulated, family, monkeypatch, tmp_path):
    """The first GPU could hold the whole model, but not the work as well."""
    folder = tiny.reading_bytes(family, tmp_path)
    config = HqqExtConfig(calibration_data=tiny.token_ids(9, 128).tolist(), backend="reference")
    # The same batches of experts on both.
    monkeypatch.setattr("hf_quant_ext.calibration.solve.experts.total_memory", lambda _: 1 << 30)
    needs, needed = [], MemoryPlan.needed
    monkeypatch.setattr(MemoryPlan, "needed", lambda *given: needs.append(needed(*given)) or needs[-1])
    with simulated() as sim:
        finished = tiny.load(config, family, folder, device_map="cuda").get_memory_footprint()
    assert max(needs) / 5 < sim.peak[GPU] - finished - float_bytes(folder) < max(needs)
    with simulated(count=2, memory=int(max(needs) + 0.8 * finished)):
        model = tiny.load(config, family, folder, device_map="sequential")
        assert set(model.hf_device_map.values()) == {0, 1}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (AwqExtConfig(group_size=32, calibration_data=tiny.token_ids(8, 64)), {"model.layers.1": "cpu"}),
        (Fp8ExtConfig(weight_granularity="tensor"), {"model.layers.0": "disk"}),
        (HqqExtConfig(lm_head_bits=8), {"lm_head": "cpu", "model.embed_tokens": "cpu"}),
    ],
    ids=["awq", "per tensor", "tied head"],
)
@torch.no_grad()
def test_a_map_that_offloads_is_applied_after_the_work(gpus, config, changes, monkeypatch, tmp_path):
    folder, device_map = tiny.source(tie_word_embeddings=True), dict.fromkeys(PARTS, 0) | changes
    plain, expected = tiny.load(folder=folder), tiny.load(config, folder=folder)
    solved_on, pack = set(), Grid.pack
    monkeypatch.setattr(
        Grid, "pack", lambda grid, codes, *more: solved_on.add(codes.device.type) or pack(grid, codes, *more)
    )
    with gpus():
        model = tiny.load(config, folder=folder, device_map=device_map, offload_folder=tmp_path / "offload")
        assert solved_on == {"cuda"} and device_map == dict.fromkeys(PARTS, 0) | changes
        assert model.model.norm.weight.is_cuda and next(model.get_submodule(min(changes)).parameters()).is_meta
        found = model(tiny.token_ids().cuda()).logits.cpu()
        model.save_pretrained(tmp_path / "out")
    assert tiny.distance(found, tiny.output(plain)) < 1.25 * tiny.error(expected, plain)
    assert tiny.distance(found, tiny.output(tiny.load(folder=tmp_path / "out"))) < 0.02


def test_the_command_solves_on_a_gpu_that_cannot_hold_the_model(simulated, run, monkeypatch, tmp_path):
    monkeypatch.setattr(MemoryPlan, "fits_on", lambda *_: False)
    with simulated() as gpu:
        run("quantize", tiny.source(**DEEP), tmp_path / "out", "--device", "cuda")
        visiting = gpu.peak[torch.device("cuda:0")]
    monkeypatch.setattr(MemoryPlan, "fits_on", lambda *_: True)
    with simulated() as gpu:
        run("quantize", tiny.source(**DEEP), tmp_path / "held", "--device", "cuda")
        assert 0 < visiting < gpu.peak[torch.device("cuda:0")] - 0.8 * tiny.weight_bytes(tmp_path / "out")
    assert tiny.same_tensors(tiny.stored(tmp_path / "out"), tiny.stored(tmp_path / "held"))


@pytest.mark.parametrize("fits", [False, True])
def test_the_command_fills_a_template_on_a_gpu(fits, simulated, run, monkeypatch, tmp_path):
    like = exporting.rearranged_template(source := exporting.source(num_hidden_layers=1), tmp_path)
    monkeypatch.setattr(MemoryPlan, "fits_on", lambda *_: fits)
    with simulated():
        flags = ["--like", like, "--gguf-type", "q5_k", "--device", "cuda", "--calib-size", 2]
        assert "Calibrated on" in run("quantize", source, tmp_path / "out.gguf", *flags).out
    assert exporting.largest_error(tmp_path / "out.gguf", like) < 0.1


@pytest.mark.usefixtures("reads_nothing")
def test_a_block_that_is_split_over_gpus_is_refused_before_loading(gpus):
    with gpus(2), pytest.raises(ValueError, match=r"splits model\.layers\.1"):
        tiny.load(AwqExtConfig(group_size=32), device_map=dict.fromkeys(PARTS, 0) | {"model.layers.1.mlp": 1})


@pytest.mark.usefixtures("reads_nothing")
@pytest.mark.parametrize(
    ("device_map", "memory"), [({"": "cpu", "model.norm": 0}, 100_000), ("cuda", 400_000)], ids=["a block", "the model"]
)
def test_a_gpu_that_is_too_small_is_refused_before_loading(simulated, device_map, memory, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "needed", lambda *_: 100_000)
    with simulated(memory=memory), pytest.raises(ValueError, match=r"cuda:0 has .* free"):
        tiny.load(AwqExtConfig(group_size=32), folder=tiny.source(**DEEP), device_map=device_map)


def test_auto_says_so_if_no_gpu_has_room(simulated):
    with simulated(memory=300_000), pytest.warns(UserWarning, match="stays on the CPU: cuda:0 has 300.0 kB free"):
        assert tiny.load(HqqExtConfig(calibration_data=DATA), device_map="auto").device == CPU


def test_a_block_of_experts_is_one_batch_and_a_block_of_columns_one_launch(simulated):
    folder = tiny.source("mixtral", num_hidden_layers=1, intermediate_size=64)
    config = HqqExtConfig(calibration_data=DATA, modules_to_not_convert="self_attn", backend="reference")
    with simulated(interpret_gptq=True) as sim:
        gptq.round_block(
            *(torch.ones(1, 1, 1, device="cuda") for _ in range(5)), Scheme(4, 64)
        )  # the check's own launch
        sim.launches.clear()
        model = tiny.load(config, "mixtral", folder, device_map="cuda")
        assert sim.launches == ["sweep", "sweep"]  # four experts' two projections, each of 64 columns
        assert hf_quant_ext.summary(model).quantized_bytes
