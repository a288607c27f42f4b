"""What is known to break CUDA graphs. Each test asserts the logits, and whether a graph gave them."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import tiny
from graphs import CLOSE, GRAPH, error, filled_cache, generated, note, pair, step_error, steps
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.decode import cuda
from hf_quant_kernels.graph import lowering
from hf_quant_kernels.graph.nodes import Graph

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Using .* instead", "error:.*decodes more slowly")]


def block(model):
    return model.model.layers[0]


def with_new_data(model):
    weight = block(model).input_layernorm.weight
    weight.data = -weight.data


def assigned(model):
    state = {
        name: -tensor if "post_attention" in name else tensor.clone() for name, tensor in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)


def resized(model):
    model.resize_token_embeddings(252, mean_resizing=False)
    model.lm_head.weight.neg_()


def moved(model):
    device = model.device
    model.to("cpu").lm_head.weight.neg_()
    model.to(device)


# Each with the captures that it takes in all.
CHANGES = {
    "new data": (with_new_data, 2),
    "assigned": (assigned, 2),
    "resized": (resized, 2),
    "moved": (moved, 2),
    "an attribute": (lambda model: setattr(block(model).self_attn, "scaling", 1.0), 2),
    "a joined layer in place": (lambda model: block(model).mlp.up_proj.weight_scale.neg_(), 1),
    "a norm in place": (lambda model: block(model).input_layernorm.weight.neg_(), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_followed(name, graphs):
    (model, oracle), (change, captures) = pair(num_hidden_layers=1, num_key_value_heads=4), CHANGES[name]
    before = steps(model, filled_cache(oracle, "cuda"), 1)
    change(model), change(oracle)
    assert step_error(model, oracle, 1) < CLOSE and (graphs.captures, note(model)) == (captures, GRAPH)
    assert tiny.distance(steps(oracle, filled_cache(oracle, "cpu"), 1)[..., :250], before[..., :250]) > 0.05


def test_a_step_that_has_started_is_dropped_if_the_model_has_changed(graphs):
    def results(model):
        first = steps(model, cache := filled_cache(oracle, model.device))
        with_new_data(model)
        return torch.cat([first, steps(model, cache)], 1)

    model, oracle = pair(num_hidden_layers=1)
    assert tiny.distance(results(model), results(oracle)) < CLOSE and (graphs.captures, graphs.replays) == (2, 3)


def test_logits_are_not_overwritten_by_later_steps(graphs):
    (model, oracle), ids = pair(num_hidden_layers=1), tiny.token_ids(1, 1)
    first = model(ids.to("cuda"), past_key_values=(cache := filled_cache(oracle, "cuda"))).logits
    steps(model, cache, 2)
    assert tiny.distance(first.cpu(), oracle(ids, past_key_values=filled_cache(oracle, "cpu")).logits) < CLOSE
    assert graphs.replays == 3


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_soft_cap_counts_where_the_models_own_attention_has_it(attention, graphs):
    if attention == "sdpa" and not transformers.__version__.startswith("5.17."):
        pytest.skip("there sdpa ignores the cap, and later releases refuse it")
    model, oracle = pair("gemma2", attn_logit_softcapping=0.05, final_logit_softcapping=2.0)
    for each in (model, oracle):
        each.config._attn_implementation = attention
    assert step_error(model, oracle) < CLOSE and graphs.replays == 2


def test_an_attention_option_that_is_not_known_is_refused(graphs):
    model, oracle = pair(num_hidden_layers=1)
    assert step_error(model, oracle, 1, temperature=2.0) < CLOSE
    assert graphs.replays == 0 and "its attention takes temperature" in note(model)


@pytest.mark.parametrize("length", [3, 9])
@pytest.mark.parametrize("drops_keys", [True, False])
def test_a_window_over_padded_prompts(length, drops_keys, graphs):
    """A cache that was made without the config keeps all keys, and then only the mask has the window."""
    model, oracle = pair("mistral", num_hidden_layers=1, sliding_window=4)
    mask = (torch.arange(length) >= torch.tensor([[length - 2], [0]])).long()
    given = {"input_ids": tiny.token_ids(2, length), "attention_mask": mask}
    assert error(model, oracle, 4, **given, **{} if drops_keys else {"past_key_values": DynamicCache()}) < CLOSE
    assert graphs.replays == 3


def test_a_length_that_the_model_computes_on_is_not_frozen(graphs):
    """Llama 4 scales its queries by their position. Here no layer attends in chunks."""
    model, oracle = pair("llama4_text", num_hidden_layers=1, no_rope_layer_interval=1, floor_scale=2, attn_scale=1.0)
    assert step_error(model, oracle, 3) < CLOSE
    makes_an_unused_chunked_mask = transformers.__version__.startswith("5.17.")
    assert (graphs.captures, graphs.replays) == ((0, 0) if makes_an_unused_chunked_mask else (1, 3))
    assert (note(model) == GRAPH) != makes_an_unused_chunked_mask


def test_positions_that_come_from_the_cache_are_not_frozen(graphs):
    assert step_error(*pair("gpt2"), count=3) < CLOSE and (graphs.captures, graphs.replays) == (1, 3)


ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_a_rope_that_switches_by_length(kind, graphs):
    rope = (
        ROPES[kind] | {"rope_theta": 100.0} | ({"original_max_position_embeddings": 16} if kind == "longrope" else {})
    )
    changes = {"num_hidden_layers": 1, "initializer_range": 0.15, "rope_parameters": rope}
    folder = tiny.made("llama", changes | {"max_position_embeddings": 16 if kind == "dynamic" else 64})
    model, oracle = (
        tiny.load(HqqExtConfig(effort="fast", backend=name), folder=folder) for name in ("auto", "reference")
    )
    model.to("cuda")
    assert max(error(model, oracle, 5, input_ids=tiny.token_ids(1, length)) for length in (14, 3)) < CLOSE
    assert (graphs.replays, note(model) == GRAPH) in ((0, False), *[(8, True)] * (kind == "longrope"))


def test_a_second_thread_runs_eagerly_meanwhile(graphs, monkeypatch):
    model, oracle = pair(num_hidden_layers=1)
    assert step_error(model, oracle, 1) < CLOSE
    run, errors = cuda._GraphStep.run, []

    def interrupted(*given):
        with ThreadPoolExecutor(1) as thread:
            errors.append(thread.submit(torch.no_grad()(step_error), model, oracle, 1, 7).result())
        return run(*given)

    monkeypatch.setattr(cuda._GraphStep, "run", interrupted)
    assert step_error(model, oracle, 1) < CLOSE and errors[0] < CLOSE and graphs.replays == 2


def while_capturing(monkeypatch, action):
    run = Graph.run

    def interrupted(graph):
        outputs = run(graph)
        if torch.cuda.is_current_stream_capturing():
            action(outputs)
        return outputs

    monkeypatch.setattr(Graph, "run", interrupted)


def test_another_thread_may_sample_during_a_capture(graphs, monkeypatch):
    drawn, odds = [], torch.tensor([0.0, 1.0], device="cuda")

    def sample(_):
        (thread := threading.Thread(target=lambda: drawn.append(int(torch.multinomial(odds, 1))))).start()
        thread.join()

    while_capturing(monkeypatch, sample)
    assert step_error(*pair(num_hidden_layers=1)) < CLOSE and (drawn, graphs.replays) == ([1], 2)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}, tiny.slow({"assistant_model": True})],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate_that_reorder_or_crop_the_cache(options, graphs):
    def tokens(model):
        helper = {"assistant_model": copy.deepcopy(model)} if "assistant_model" in options else {}
        if helper:  # or a random model would stop after each first token, and never decode a second
            helper["assistant_model"].generation_config.assistant_confidence_threshold = 0
        ids = torch.tensor([[5, 6, 7, 5, 6]], device=model.device)
        return model.generate(ids, max_new_tokens=5, do_sample=False, **options | helper).tolist()

    model, oracle = pair(num_hidden_layers=1)
    assert tokens(model) == tokens(oracle) and graphs.replays >= 2


def test_a_cache_that_is_copied_cropped_or_of_another_kind(graphs):
    def results(model):
        steps(model, cache := filled_cache(oracle, model.device), 2)
        twin = copy.deepcopy(cache)
        cache.crop(-3)
        found = [steps(model, each, 1) for each in (cache, twin)]
        static = StaticCache(model.config, 8)
        model(tiny.token_ids(1, 3).to(model.device), past_key_values=static)
        return torch.cat([*found, steps(model, static, 1)])

    model, oracle = pair(num_hidden_layers=1)
    assert tiny.distance(results(model), results(oracle)) < CLOSE
    assert graphs.replays == 4 and "its cache has a StaticLayer" in note(model)


def test_a_hook_runs_and_the_graph_returns_without_it(graphs):
    model, oracle = pair(num_hidden_layers=1)
    assert step_error(model, oracle, 1) < CLOSE
    handles = [block(each).mlp.register_forward_hook(lambda _, __, out: -out) for each in (model, oracle)]
    assert step_error(model, oracle, 1) < CLOSE and graphs.replays == 1 and "mlp has a hook" in note(model)
    for handle in handles:
        handle.remove()
    assert step_error(model, oracle, 1) < CLOSE and graphs.replays == 2


def test_hidden_states_come_from_the_model_and_do_not_end_graphs(graphs):
    model, oracle = pair(num_hidden_layers=1)
    found, expected = (generated(each, 2, output_hidden_states=True).hidden_states[1][0] for each in (model, oracle))
    assert tiny.distance(found.cpu(), expected) < CLOSE and "output_hidden_states is on" in note(model)
    assert step_error(model, oracle, 1) < CLOSE and graphs.replays == 1


def test_a_kernel_from_the_hub_does_not_end_graphs(graphs):
    model, oracle = pair(num_hidden_layers=1)
    norm = block(model).input_layernorm

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    vars(norm).update(forward=forward.__get__(norm), _kernel_repo="a repository")  # as the kernels package marks it
    assert step_error(model, oracle) < CLOSE and graphs.replays == 2


def test_positions_that_depend_on_the_picture(graphs):
    """Qwen2-VL keeps their offset on the model, anew for each prompt."""
    model, oracle = pair("qwen2_5_vl")
    for each in (model, oracle):
        each.config.image_token_id, each.config.vision_start_token_id = tiny.IMAGE_TOKEN, 254
    for side in (4, 6):
        ids = torch.tensor([[5, 254, *[tiny.IMAGE_TOKEN] * (side * side // 4), 6]])
        picture = {
            "pixel_values": torch.randn(side * side, 3 * 2 * 14 * 14),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
        assert (
            error(model, oracle, 2, input_ids=ids, mm_token_type_ids=(ids == tiny.IMAGE_TOKEN).int(), **picture) < 1e-3
        )
    assert (graphs.captures, graphs.replays) == (1, 2)
    assert error(model, oracle, 2, input_ids=tiny.token_ids(1, 4)) < CLOSE and graphs.replays == 3


@pytest.mark.parametrize("first", [True, False])
def test_inference_mode_may_come_and_go(first, graphs):
    model, oracle = pair(num_hidden_layers=1)
    for is_on in (first, not first):
        with torch.inference_mode(is_on), torch.no_grad():
            assert step_error(model, oracle, 1) < CLOSE
    assert (graphs.captures, graphs.replays) == (1, 2)


def test_gradients_and_autocast_run_eagerly(graphs):
    model, oracle = pair(num_hidden_layers=1)
    assert step_error(model, oracle, 1) < CLOSE
    cache = filled_cache(oracle, "cuda")
    with torch.enable_grad():
        assert steps(model, cache, 1).requires_grad and "gradients are on" in note(model)
    with torch.autocast("cuda", torch.float16):
        assert step_error(model, oracle, 1) < 0.01 and "autocast is on" in note(model)
    assert graphs.replays == 1


def test_a_copy_has_graphs_of_its_own(graphs):
    model, oracle = pair(num_hidden_layers=1)
    assert step_error(model, oracle, 1) < CLOSE
    twin = pickle.loads(pickle.dumps(model)).to("cuda")
    model.lm_head.weight.neg_()
    assert step_error(twin, oracle, 1) < CLOSE and graphs.captures == 2


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("fault", [lambda outputs: outputs[0].sum().item(), run_out_of_memory], ids=["wait", "memory"])
def test_a_failed_capture_warns_once_and_leaves_all_as_it_was(fault, graphs, monkeypatch):
    def sampled(model):
        torch.manual_seed(1)
        return generated(model, 3, do_sample=True).sequences.tolist()

    (model, oracle), stream = pair(num_hidden_layers=1), torch.cuda.current_stream()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="recording it failed") as caught:
        while_capturing(patch, fault)
        found = sampled(model)
        assert step_error(model, oracle) < CLOSE
    assert sum("recording it failed" in str(each.message) for each in caught) == 1 and graphs.replays == 0
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing() and gc.isenabled()
    assert sampled(model.to("cuda")) == found and graphs.replays == 2


def test_the_collector_frees_no_graph_during_a_capture(graphs, monkeypatch):
    thresholds = gc.get_threshold()
    garbage, oracle = pair(num_hidden_layers=1)
    assert step_error(garbage, oracle, 1) < CLOSE
    model, held = pair(num_hidden_layers=1)[0], [garbage]
    garbage.cycle = [garbage]
    del garbage

    def make_garbage(_):
        held.clear()
        gc.set_threshold(1, 1, 1)
        assert len([[[]] for _ in range(10**5)]) > 0
        gc.set_threshold(*thresholds)

    while_capturing(monkeypatch, make_garbage)
    assert step_error(model, oracle) < CLOSE and graphs.replays == 3


def test_a_graph_that_gives_other_results_is_never_used(graphs, monkeypatch):
    monkeypatch.setattr(cuda, "_narrower", lambda *_: 2)
    model, oracle = pair(num_hidden_layers=1)
    with pytest.warns(UserWarning, match="its recording gave other results") as caught:
        assert step_error(model, oracle, 5) < CLOSE
    assert sum("other results" in str(each.message) for each in caught) == 1
    assert (graphs.captures, graphs.replays) == (1, 0) and "gave other results" in note(model)


def test_a_fused_kernel_that_is_wrong_is_never_used(graphs, monkeypatch):
    monkeypatch.setitem(lowering._POINTWISE, "silu", "{0} / (1.2 + tl.exp(-{0}))")
    with pytest.warns(UserWarning, match="differs from the reference"):
        assert step_error(*pair(num_hidden_layers=1)) < CLOSE
    assert graphs.captures == 0
