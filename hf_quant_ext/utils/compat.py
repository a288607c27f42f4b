"""The private names of transformers, accelerate and vLLM that we use. No other module spells one.

Setting an attribute that upstream no longer reads, or testing for one that it no longer sets, raises nothing. So
`check` looks for each name in the code that it belongs to, before a load.
"""

import functools
import importlib.util
import inspect
from types import CodeType
from typing import Any

# Each name's module. An optional one serves a feature that turns itself off, or is absent from older releases.
REQUIRED: dict[str, str] = {}
OPTIONAL: dict[str, str] = {}


def _private(name: str, module: str = "transformers.modeling_utils", table: dict[str, str] = REQUIRED) -> str:
    table[name] = module
    return name


WEIGHT_CONVERSIONS = _private("_weight_conversions", "transformers.core_model_loading")
IS_INITIALIZED = _private("_is_hf_initialized", "transformers.core_model_loading")
KEEP_IN_FP32 = _private("_keep_in_fp32_modules_strict")
DTYPE_PLAN = _private("_get_dtype_plan")
IGNORED_IF_MISSING = _private("_keys_to_ignore_on_load_missing")
IGNORED_IF_UNEXPECTED = _private("_keys_to_ignore_on_load_unexpected")
IGNORED_ON_SAVE = _private("_keys_to_ignore_on_save")
HAS_ADAPTER = _private("_hf_peft_config_loaded")
UPLOAD = _private("_upload_modified_files")
DOWNLOAD_ARGUMENTS = _private("download_kwargs")
EXPERTS_IMPLEMENTATION = _private("_experts_implementation_internal", "transformers.configuration_utils")
APPLY_GATE = _private("_apply_gate", "transformers.integrations.moe")
OFFLOAD_HOOK = _private("_hf_hook", "accelerate.hooks")
HOOKED_FORWARD = _private("_old_forward", "accelerate.hooks")
IS_QUANTIZED = _private("_is_quantized", table=OPTIONAL)
POST_EXPERT_NORM = _private("_apply_post_expert_norm", "transformers.integrations.moe", OPTIONAL)
REDIRECT_TASK = _private("_resolve_deprecated_task", "transformers.pipelines", OPTIONAL)
GENERATE_ARGUMENTS = _private("_prepare_generate_kwargs", "transformers.pipelines.base", OPTIONAL)
ATTENTION_IMPLEMENTATION = _private("_attn_implementation_internal", "transformers.configuration_utils", OPTIONAL)
CHECKPOINTING = _private("_gradient_checkpointing_func", "transformers.modeling_layers", OPTIONAL)
OUTPUT_COLLECTOR = _private("_active_collector", "transformers.utils.output_capturing", OPTIONAL)
SAMPLE = _private("_sample", "transformers.generation.utils", OPTIONAL)
HUB_KERNEL = _private("_kernel_repo", "kernels._internals.layer.layer", OPTIONAL)
HUB_FUNCTIONS = _private("_kernel_funcs", "kernels._internals.layer.layer", OPTIONAL)
PAGED_VIEWS = _private(
    "_kv_token_views", "transformers.generation.continuous_batching.cache_allocators.full_attention", OPTIONAL
)
REGISTRIES = [_private(name, "transformers.utils.generic", OPTIONAL) for name in ("_global_mapping", "_local_mapping")]
VLLM_KERNELS = _private("_POSSIBLE_KERNELS", "vllm.model_executor.kernels.linear", OPTIONAL)


def _words(code: CodeType) -> set[Any]:
    inner = (_words(value) if isinstance(value, CodeType) else [value] for value in code.co_consts)
    return {*code.co_names, *code.co_varnames}.union(*inner)


@functools.cache
def words_in(module: str) -> set[Any]:
    """The names and constants in a module's compiled code, which is there even where its source is not."""
    spec: Any = importlib.util.find_spec(module)
    return _words(spec.loader.get_code(module)) if spec else set()


def check() -> None:
    if missing := [f"{name} in {module}" for name, module in REQUIRED.items() if name not in words_in(module)]:
        raise ImportError(
            f"hf-quant-ext relies on {', '.join(missing)}, which this release lacks. Upgrade hf-quant-ext."
        )


def _load_variables() -> dict[str, Any]:
    """Those of the `from_pretrained` call that is under way, which tells its quantizer little. Empty outside one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "from_pretrained" and frame.f_globals["__name__"] == REQUIRED[DOWNLOAD_ARGUMENTS]:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def download_arguments() -> dict[str, Any]:
    """Where the load finds its files."""
    if (given := _load_variables().get(DOWNLOAD_ARGUMENTS)) is None:
        return {}
    return {name: given[name] for name in ("cache_dir", "local_files_only", "token", "revision", "subfolder")}


def config_being_loaded() -> Any:
    """The model's own, or None outside a load."""
    return _load_variables().get("config")


def offload_folder() -> str | None:
    return _load_variables().get("offload_folder")


def given_state_dict() -> dict[str, Any]:
    """The tensors that the load was given in place of files."""
    return _load_variables().get("state_dict") or {}
