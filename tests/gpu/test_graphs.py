"""Plain `generate` through a CUDA graph: which models, and which ways to call it."""

import gc
import re
import weakref

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import StoppingCriteria, TextIteratorStreamer, pipeline
from transformers.generation.utils import DeferredStopCheck

import tiny
from graphs import CLOSE, GRAPH, error, filled_cache, generated, logits, note, pair, step_error, steps
from hf_quant_ext import Fp4ExtConfig, Fp8Cache, Fp8ExtConfig, HqqExtConfig, TrellisExtConfig, W8A8ExtConfig, summary
from hf_quant_ext.decode.cuda import CudaBackend
from hf_quant_ext.decode.step import _MOST_RECORDINGS
from hf_quant_ext.nn import packed_modules

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Using .* instead", "error:.*decodes more slowly")]
WARMUP = CudaBackend.warmup_steps
# docs/models.md gives the same reasons.
EAGER = {
    "bloom": "computes on positions, the mask or the cache",
    "mamba": "its cache",
    "deepseek_v3": "computes on positions, the mask or the cache|does not attend to just",
    "llama4_text": "computes on positions, the mask or the cache",
    "t5": "encoder-decoder",
    "bart": "encoder-decoder",
}
if transformers.__version__.startswith("5.17."):
    EAGER["falcon"] = "computes on positions|attention interface"
GRAPHED = [
    family for family, (kind, _) in tiny.FAMILIES.items() if kind in (tiny.CAUSAL, tiny.SEEING) and family not in EAGER
]


def prompts(model):
    """With a picture, for a model that sees."""
    if model.config.model_type in ("llava", "smolvlm", "gemma3") or model.config.is_encoder_decoder:
        return {name: x for name, x in tiny.inputs(model).items() if name != "decoder_input_ids"}
    return {}


@pytest.mark.parametrize("family", GRAPHED)
def test_families(family, graphs):
    model, oracle = pair(family)
    assert error(model, oracle, **prompts(model)) < (1e-3 if prompts(model) else CLOSE)  # cuDNN's convolutions use TF32
    assert (graphs.captures, graphs.replays, note(model)) == (1, 2, GRAPH)


@pytest.mark.parametrize("family", EAGER)
def test_the_other_families_say_why_not(family, graphs):
    model, oracle = pair(family)
    assert error(model, oracle, **prompts(model)) < 1e-3 and graphs.captures == 0
    assert re.search(EAGER[family], note(model))


@pytest.mark.parametrize(
    ("config", "dtype", "rows", "tolerance"),
    [
        (HqqExtConfig(effort="fast"), torch.bfloat16, 1, 0.05),
        (HqqExtConfig(3, effort="fast", lm_head_bits=8, embedding_bits=8), torch.float16, 3, 0.01),
        (
            HqqExtConfig(effort="fast", overrides={"k_proj": {"nbits": 8}}, modules_to_not_convert=["up_proj"]),
            torch.float32,
            1,
            CLOSE,
        ),
        (W8A8ExtConfig(), torch.float32, 2, 0.03),
        tiny.slow(Fp8ExtConfig(), torch.bfloat16, 1, 0.15),
        tiny.slow(Fp4ExtConfig(effort="fast"), torch.bfloat16, 2, 0.05),
    ],
)
def test_schemes_and_dtypes(config, dtype, rows, tolerance, graphs):
    model, oracle = pair(config=config, dtype=dtype, num_key_value_heads=4)
    assert step_error(model, oracle, rows=rows) < tolerance and graphs.replays == 2


@pytest.mark.parametrize("rows", [1, 2])
def test_a_llama_block_is_nine_launches(rows, gpu, graphs):
    if gpu is None:
        pytest.skip("the simulated GPU counts them")
    assert step_error(*pair(num_hidden_layers=3, num_key_value_heads=4), count=1, rows=rows) < CLOSE
    names, matmul = gpu.cuda.captures[-1], "wide_gemv" if rows == 1 else "gemm"
    second, third = [at for at, name in enumerate(names) if name == "flash_decoding"][1:]
    assert names[second:third] == ["flash_decoding", *[matmul, "fused"] * 4]


@pytest.mark.parametrize(
    ("config", "matmul"),
    [(HqqExtConfig(effort="fast", rotate=True), "wide_gemv"), (TrellisExtConfig(effort="fast"), "trellis_gemm")],
    ids=["rotated", "trellis"],
)
@pytest.mark.filterwarnings("ignore:transformers runs this model")
def test_layers_that_share_an_input_transform_it_in_one_launch(config, matmul, gpu, graphs):
    assert step_error(*pair(config=config, num_key_value_heads=4), count=1) < CLOSE and graphs.replays == 1
    if gpu is not None:
        launches = [name for name in gpu.cuda.captures[-1] if name in ("transform_inputs", matmul)]
        assert launches == ["transform_inputs", matmul] * 8


def test_experts_on_a_trellis(graphs):
    assert (
        step_error(*pair("mixtral", TrellisExtConfig(effort="fast"), num_hidden_layers=1, num_key_value_heads=4))
        < CLOSE
    )
    assert graphs.replays == 2


@pytest.mark.parametrize("rows", [1, 2])
def test_siblings_may_each_have_their_own_activation_order(rows, graphs):
    model, oracle = pair(num_hidden_layers=1, num_key_value_heads=4)
    for ours, theirs in zip(packed_modules(model), packed_modules(oracle), strict=True):
        order = torch.randperm(theirs[1].packed_width).int()
        for _, layer in (ours, theirs):
            weight = layer.packed.replace(
                order=order.to(layer.packed.codes.device), scheme=layer.scheme._replace(reordered=True)
            )
            layer.store(weight, layer.dtype, layer.backend)
    assert step_error(model, oracle, count=1, rows=rows) < CLOSE and graphs.replays == 1


def test_a_short_call_captures_nothing_and_a_graph_is_kept_between_calls(graphs, monkeypatch):
    assert WARMUP > 20  # transformers' default length
    monkeypatch.setattr(CudaBackend, "warmup_steps", 3)
    model, oracle = pair(num_hidden_layers=1)
    assert error(model, oracle) < CLOSE and graphs.captures == 0
    assert "the first 3 tokens at each batch size run eagerly" in note(model)
    assert error(model, oracle) < CLOSE and (graphs.captures, graphs.replays) == (1, 1)
    assert error(model, oracle, input_ids=tiny.token_ids(2, 3, seed=1)) < CLOSE
    assert (graphs.captures, graphs.replays) == (1, 3)


def test_experts_keep_their_graph_between_calls(graphs):
    """transformers 5.17 switches the experts' implementation for each call's decoding."""
    model, oracle = pair("mixtral", num_hidden_layers=1)
    assert max(error(model, oracle, 2, input_ids=tiny.token_ids(1, 2, seed)) for seed in range(2)) < CLOSE
    assert (graphs.captures, graphs.replays) == (1, 2)


def test_sampling_draws_what_the_eager_model_draws(graphs, monkeypatch):
    model, _ = pair(num_hidden_layers=1)

    def sampled():
        torch.manual_seed(1)
        return generated(model, 4, do_sample=True, top_k=50).sequences.tolist()

    found = sampled()
    assert graphs.replays == 3
    monkeypatch.setattr(CudaBackend, "warmup_steps", 99)
    model.to("cuda")  # forgets its graphs
    assert sampled() == found and graphs.replays == 3


def test_streaming_and_pipelines(graphs):
    (model, oracle), tokenizer = pair(num_hidden_layers=1), tiny.tokenizer()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    found, expected = (
        pipeline("text-generation", each, tokenizer=tokenizer, device=each.device)("w5 w6 w7", **options)
        for each in (model, oracle)
    )
    assert found == expected and graphs.replays == 2
    streamer = TextIteratorStreamer(tokenizer)
    generated(model, input_ids=torch.tensor([[5, 6, 7]]), streamer=streamer)
    assert "".join(streamer).replace(" ", "") == expected[0]["generated_text"].replace(" ", "") and graphs.replays == 4


def test_a_chat_goes_on_from_a_returned_cache_while_another_uses_the_graph(graphs):
    def chats(model):
        first = generated(model, input_ids=tiny.token_ids(1, 4))
        other = generated(model, input_ids=tiny.token_ids(1, 6, seed=1))
        longer = torch.cat([first.sequences.cpu(), tiny.token_ids(1, 2, seed=2)], 1)
        again = generated(model, input_ids=longer, past_key_values=first.past_key_values)
        return torch.cat([*first.logits, *other.logits, *again.logits]).cpu()

    model, oracle = pair(num_hidden_layers=1)
    assert tiny.distance(chats(model), chats(oracle)) < CLOSE and (graphs.captures, graphs.replays) == (1, 6)


def test_the_cache_grows_past_its_room_and_a_long_past_is_split(graphs, monkeypatch):
    monkeypatch.setattr("hf_quant_kernels.kv_buffer._LEAST_SPARE", 0)
    model, oracle = pair(num_hidden_layers=1, max_position_embeddings=512)
    assert step_error(model, oracle, count=4, length=2) < CLOSE
    assert step_error(model, oracle, count=1, length=300) < CLOSE and (graphs.captures, graphs.replays) == (1, 5)


def test_a_cache_ends_as_transformers_would_leave_it(graphs):
    model, oracle = pair("gemma2", sliding_window=4)
    found, expected = (generated(each).past_key_values for each in (model, oracle))
    for one, other in zip(found.layers, expected.layers, strict=True):
        assert tiny.distance(torch.cat([one.keys, one.values]).cpu(), torch.cat([other.keys, other.values])) < CLOSE
        assert (type(one), one.get_seq_length()) == (type(other), other.get_seq_length())
    assert graphs.replays == 2


def test_lora_is_in_the_graph_and_can_be_switched(graphs):
    def tuned(model):
        torch.manual_seed(0)
        settings = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = get_peft_model(model, settings)
        model.add_adapter("other", settings)
        for name, parameter in sorted(model.named_parameters()):
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape) * 0.2)
        return model.eval()

    def results(model):
        found = [logits(model, 2), logits(model, 2)]
        with model.disable_adapter():
            found.append(logits(model, 2))
        model.set_adapter("other")
        found.append(logits(model, 2))
        model.base_model.model.model.layers[0].mlp.down_proj.scaling["other"] *= 5
        return [*found, logits(model, 2)]

    model, oracle = map(tuned, pair(num_hidden_layers=1))
    found, expected = results(model), results(oracle)
    assert max(map(tiny.distance, found, expected)) < CLOSE < 0.05 < min(map(tiny.distance, found[1:], found[2:]))
    assert (graphs.captures, graphs.replays) == (4, 5)


class _Counting(StoppingCriteria):
    calls = 0

    def __call__(self, input_ids, scores, **_):
        self.calls += 1
        return input_ids[:, -1] < 0


def test_the_host_runs_ahead_only_where_no_caller_sees_the_extra_step(graphs, monkeypatch):
    deferred, finish = [], DeferredStopCheck.finish
    monkeypatch.setattr(DeferredStopCheck, "finish", lambda self: deferred.append(finish(self)) or deferred[-1])
    (model, oracle), ids = pair(num_hidden_layers=1), tiny.token_ids(1, 4)
    expected = generated(oracle, input_ids=ids)
    ending = {"input_ids": ids, "min_new_tokens": 0, "eos_token_id": int(expected.sequences[0, -1])}
    generated(model, 2, input_ids=ids)
    found = generated(model, 9, **ending)
    assert deferred == [1] and found.sequences.tolist() == expected.sequences.tolist()
    assert (len(found.logits), found.past_key_values.get_seq_length()) == (3, 6)
    generated(model, 9, **ending, stopping_criteria=[criterion := _Counting()])
    generated(model, 9, **ending, streamer=TextIteratorStreamer(tiny.tokenizer()))
    with model.register_forward_hook(lambda *_: None):
        generated(model, 9, **ending)
    assert deferred == [1] and criterion.calls == 3


def test_no_token_makes_the_host_wait(gpu, graphs):
    model, oracle = pair("mixtral", num_hidden_layers=1)
    steps(model, cache := filled_cache(oracle, "cuda"))
    ids, mask = tiny.token_ids(1, 1).to("cuda"), torch.ones(1, 8, dtype=torch.long, device="cuda")
    if gpu is None:
        torch.cuda.set_sync_debug_mode("error")
    before = gpu and (gpu.waits.copy(), gpu.moved.copy())
    try:
        model(ids, attention_mask=mask, past_key_values=cache)
    finally:
        if gpu is None:
            torch.cuda.set_sync_debug_mode("default")
    assert before == (gpu and (gpu.waits, gpu.moved)) and graphs.replays == 3


def test_graphs_are_few_and_go_with_the_model_at_once(graphs, monkeypatch):
    made, build = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: (graph := build(), made.append(weakref.ref(graph)))[0])
    monkeypatch.setattr("hf_quant_ext.decode.step._MOST_RECORDINGS", 2)
    assert _MOST_RECORDINGS <= 8
    model, oracle = pair(num_hidden_layers=1)
    gc.collect()
    gc.disable()
    try:
        assert max(step_error(model, oracle, count=1, rows=rows) for rows in (2, 3, 4, 2)) < CLOSE
        assert [graph() is None for graph in made] == [True, True, False, False]
        gc.collect()  # the interpreter leaves its arguments in cycles
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight_packed.untyped_storage())
        del model
        assert weight() is None and not any(graph() for graph in made)
    finally:
        gc.enable()


def test_the_switch(graphs, monkeypatch):
    monkeypatch.setenv("HF_QUANT_EXT_REPLAY", "0")
    assert step_error(*pair(num_hidden_layers=1), count=1) < CLOSE and graphs.captures == 0


def test_the_default_call_calibrates_on_the_gpu_and_then_decodes_through_a_graph(graphs, tmp_path):
    folder = tiny.reading_bytes("llama", tmp_path)
    with tiny.no_warnings():
        model = tiny.load(HqqExtConfig(), folder=folder, device_map="auto")
    exact = tiny.load(None, folder=folder)
    fast, on_the_cpu = (
        tiny.load(HqqExtConfig(effort=effort, backend="reference"), folder=folder) for effort in ("fast", "balanced")
    )
    loss, fast_loss, cpu_loss = (tiny.error(each, exact) for each in (model, fast, on_the_cpu))
    assert loss < 0.8 * fast_loss and loss < 1.1 * cpu_loss
    generated(model)
    assert "Calibrated on" in str(summary(model)) and note(model) == GRAPH


def test_a_float8_cache_has_a_graph_of_its_own(graphs):
    settings = {"kv_cache_quant_targets": ["k_proj", "v_proj"], "calibration_data": tiny.token_ids(8, 64)}
    model, oracle = pair(config=HqqExtConfig(effort="fast", **settings))
    found, expected = (steps(x, filled_cache(oracle, x.device, cache=Fp8Cache(x)), 3) for x in (model, oracle))
    assert note(model) == GRAPH
    plain = steps(oracle, filled_cache(oracle, "cpu"), 3)
    assert tiny.distance(found, expected) < 0.1 * tiny.distance(plain, expected)
    assert step_error(model, oracle) < CLOSE and note(model) == GRAPH
