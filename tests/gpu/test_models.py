"""Load, calibrate, generate and save on GPUs. The oracle is the same job on the CPU, on the reference backend."""

import copy
import warnings

import pytest
import torch

import hf_quant_ext
import tiny
from hf_quant_ext import AwqExtConfig, Fp4ExtConfig, Fp8Cache, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.calibration.engine import Calibration
from hf_quant_ext.calibration.solve import folding
from hf_quant_ext.cli.commands import app
from hf_quant_ext.utils.devices import ieee_float32

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Using .* instead")]

DATA = {"calibration_data": tiny.token_ids(6, 32, seed=1).tolist()}
METHODS = {
    "hqq": HqqExtConfig,
    "hqq calibrated": lambda **more: HqqExtConfig(**DATA, **more),
    "hqq with a head": lambda **more: HqqExtConfig(3, 32, lm_head_bits=8, **more),
    "target_bits": lambda **more: HqqExtConfig(target_bits=5, **DATA, **more),
    "awq": lambda **more: AwqExtConfig(group_size=32, **DATA, **more),
    "w8a8": W8A8ExtConfig,
    "w8a8 static": lambda **more: W8A8ExtConfig("static", **DATA, **more),
    "fp8 per tensor": lambda **more: Fp8ExtConfig(weight_granularity="tensor", **more),
    "fp8 static": lambda **more: Fp8ExtConfig("static", kv_cache_quant_targets=["k_proj", "v_proj"], **DATA, **more),
    "nvfp4": lambda **more: Fp4ExtConfig(quantize_activations=True, **DATA, **more),
}
PARTS = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]


@torch.no_grad()
def logits(model):
    return model(tiny.token_ids(1, 12).to("cuda" if model.device.type != "cpu" else "cpu")).logits.float().cpu()


def kernels_of(model):
    return {layer.kernel for layer in hf_quant_ext.summary(model).layers if layer.scheme}


def generates_what_it_predicts(model, **options):
    """Decoding runs other binaries than a prompt does, so each step is compared with one pass over the whole text."""
    prompt = tiny.token_ids(1, 5).to("cuda")
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(prompt, max_new_tokens=3, min_new_tokens=3, **settings, **options)
    with torch.no_grad():
        whole = model(out.sequences[:, :-1]).logits[0, 4:]
    return tiny.distance(torch.cat(out.logits).cpu(), whole.cpu()) < 0.05


def run_job(method, family, folder, device_map, dtype=torch.float32, offloads=False):
    """Returns the model, once it has lost no more than on the CPU, generated, and been saved whole."""
    model = tiny.load(METHODS[method](), family, device_map=device_map, dtype=dtype, offload_folder=folder / "offload")
    found = logits(model)
    assert kernels_of(model) == {"triton", *["offloaded"] * offloads}
    assert generates_what_it_predicts(model)
    model.save_pretrained(folder / "out")
    reopened = tiny.load(None, family, folder / "out")
    hf_quant_ext.set_backend(reopened, "reference")
    assert tiny.distance(found, logits(reopened)) < (0.03 if dtype == torch.bfloat16 else 0.015)
    exact = logits(tiny.load(None, family, dtype=dtype))
    on_the_cpu = logits(tiny.load(METHODS[method](backend="reference"), family, dtype=dtype))
    assert tiny.share_lost(reopened, tiny.load(None, family)) < 0.5
    assert 0 < tiny.distance(found, exact) < 1.25 * tiny.distance(on_the_cpu, exact)
    return model


@pytest.mark.parametrize("method", METHODS)
def test_every_method(gpus, method, tmp_path):
    with gpus():
        model = run_job(method, "llama", tmp_path, "auto", torch.bfloat16)
        assert all(parameter.is_cuda for parameter in model.parameters())
        if method == "fp8 static":
            assert generates_what_it_predicts(model, past_key_values=Fp8Cache(model))


@pytest.mark.parametrize("method", ["hqq", tiny.slow("awq"), "w8a8"])
def test_experts(gpus, method, tmp_path):
    with gpus():
        run_job(method, "mixtral", tmp_path, "cuda", torch.float16)


@pytest.mark.parametrize(
    ("method", "family"), [("hqq", "llama"), tiny.slow("target_bits", "llama"), ("awq", "mixtral")]
)
def test_two_devices(gpus, method, family, tmp_path):
    with gpus(2):
        model = run_job(method, family, tmp_path, dict(zip(PARTS, [0, 0, 0, 1, 1, 1], strict=True)))
        assert [layer.self_attn.o_proj.weight_packed.device.index for layer in model.model.layers] == [0, 1]


@pytest.mark.parametrize(("place", "family"), [tiny.slow("cpu", "llama"), ("disk", "llama"), ("cpu", "mixtral")])
def test_offloaded_layers(gpus, place, family, tmp_path):
    with gpus():
        run_job("hqq", family, tmp_path, dict.fromkeys(PARTS, 0) | {"model.layers.1": place}, offloads=True)


def test_calibration_beside_an_offloaded_embedding(gpus, tmp_path):
    with gpus():
        run_job("awq", "llama", tmp_path, dict.fromkeys(PARTS, 0) | {"model.embed_tokens": "cpu"})


def test_a_saved_model_loads_onto_a_gpu_or_moves_there(gpus, tmp_path):
    on_the_cpu = tiny.load(HqqExtConfig(backend="reference"))
    on_the_cpu.save_pretrained(tmp_path)
    with gpus():
        loaded = tiny.load(None, folder=tmp_path, device_map="auto")
        for model in (loaded, tiny.load(None, folder=tmp_path).to("cuda"), copy.deepcopy(loaded)):
            assert kernels_of(model) == {"triton"}
            assert tiny.distance(logits(model), logits(on_the_cpu)) < 1e-4
        loaded.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(tmp_path))


@pytest.mark.parametrize("flags", [[], ["--method", "fp8", "--weight-granularity", "tensor", "--dtype", "float16"]])
def test_the_command_on_a_gpu(gpus, flags, tmp_path):
    def quantize(device):
        app(
            ["quantize", str(tiny.source("mixtral")), str(tmp_path / device), "--device", device, *flags],
            standalone_mode=False,
        )
        return logits(tiny.load(None, "mixtral", tmp_path / device))

    expected = quantize("cpu")
    with gpus():
        assert tiny.distance(quantize("cuda"), expected) < 0.02


@pytest.fixture
def folds(monkeypatch):
    """The producer of each fold that was proved."""
    found, discover = [], folding.discover

    def noting(*given):
        found.append((fold := discover(*given)) and fold.producer)
        return fold

    monkeypatch.setattr(folding, "discover", noting)
    return found


def precision_settings():
    backends = torch.backends
    switches = [backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # after the newer settings were used
        older = None
    return older, backends.cudnn.enabled, [switch.fp32_precision for switch in switches]


TF32 = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture
def _ieee_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        switch.fp32_precision = "none"


@pytest.mark.usefixtures("_ieee_afterwards")
@pytest.mark.parametrize("setting", ["high", tiny.slow("medium"), tiny.slow("allow_tf32"), "fp32_precision"])
def test_tf32_changes_no_checkpoint_and_is_restored(gpus, folds, setting, tmp_path):
    with gpus():
        tiny.load(METHODS["awq"](), device_map="cuda").save_pretrained(tmp_path / "ieee")
        TF32[setting]()
        before = precision_settings()
        with torch.autocast("cuda", enabled=setting == "high"):
            model = tiny.load(METHODS["awq"](), device_map="cuda")
        assert precision_settings() == before
        assert generates_what_it_predicts(model)
        model.save_pretrained(tmp_path / "tf32")
    assert folds[:4] == folds[4:] and all(folds)
    assert tiny.same_tensors(tiny.stored(tmp_path / "tf32"), tiny.stored(tmp_path / "ieee"))


@pytest.mark.hub
@pytest.mark.usefixtures("_ieee_afterwards")
def test_smollm2_proves_its_folds_under_tf32(simulated, folds):
    TF32["high"]()
    config = HqqExtConfig(backend="reference", **DATA)
    with simulated():
        tiny.load(config, folder="HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1, device_map="cuda")
    assert folds == ["input_layernorm", "self_attn.v_proj", "post_attention_layernorm", "mlp.up_proj"]


@pytest.mark.usefixtures("_ieee_afterwards")
@pytest.mark.parametrize("passing", ["tf32", "ieee", "none"])
def test_a_setting_that_the_user_takes_back_leaves_no_trace(passing):
    before = precision_settings()
    torch.backends.fp32_precision = passing
    with ieee_float32():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee" and not torch.backends.cudnn.enabled
    torch.backends.fp32_precision = "none"
    assert precision_settings() == before and torch.backends.cudnn.allow_tf32


@pytest.mark.usefixtures("_ieee_afterwards")
def test_tf32_is_restored_after_a_failure(monkeypatch):
    monkeypatch.setattr(folding, "discover", lambda *_: 1 / 0)
    TF32["high"]()
    before = precision_settings()
    with pytest.raises(ZeroDivisionError):
        tiny.load(METHODS["awq"]())
    assert precision_settings() == before


def test_calibration_runs_without_hub_kernels_and_gives_them_back(simulated, monkeypatch):
    states, run = [], Calibration._solve_blocks
    monkeypatch.setattr(
        Calibration, "_solve_blocks", lambda self, *given: states.append(self.model.use_kernels) or run(self, *given)
    )
    with simulated():
        by_default = tiny.load(device_map="cuda").use_kernels
        assert tiny.load(METHODS["awq"](backend="reference"), device_map="cuda").use_kernels == by_default
    assert states == [False]


def test_gradients_of_an_adapter(gpus):
    peft = pytest.importorskip("peft")

    def gradient(**options):
        torch.manual_seed(0)
        model = tiny.load(HqqExtConfig(backend="triton" if options else "reference"), **options)
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model, ids = peft.get_peft_model(model, lora), tiny.token_ids(1, 8).to(model.device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            model(ids, labels=ids).loss.backward()
        return next(p.grad for p in model.parameters() if p.requires_grad).cpu()

    expected = gradient()
    with gpus():
        assert tiny.distance(gradient(device_map="cuda"), expected) < 0.05


@pytest.mark.parametrize(("family", "effort"), [("llama", "balanced"), ("llama", "best"), ("mixtral", "best")])
def test_the_built_in_text_gains_as_much_as_on_the_cpu(gpus, family, effort, tmp_path):
    folder = tiny.reading_bytes(family, tmp_path, tie_word_embeddings=False)
    settings = {"lm_head_bits": 4, "embedding_bits": 8, "calib_size": 4, "backend": "reference"}
    exact, fast, on_the_cpu = (
        logits(tiny.load(config, family, folder))
        for config in (None, HqqExtConfig(effort="fast", **settings), HqqExtConfig(effort=effort, **settings))
    )
    with gpus(), tiny.no_warnings():
        model = tiny.load(HqqExtConfig(effort=effort, **settings), family, folder, device_map="auto")
        assert all(parameter.is_cuda for parameter in model.parameters())
        error = tiny.distance(logits(model), exact)
    assert error < 1.25 * tiny.distance(on_the_cpu, exact) and error < 0.8 * tiny.distance(fast, exact)
