"""`quantize`: from flags to a config, and the report at the end."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards

from ..checkpoints import modelfiles
from ..checkpoints.companions import describe_left_behind
from ..config import METHODS, ExtConfig, serving
from ..config.gguf import GgufConfig
from ..data.sources import BUILTIN, SELF
from ..evaluation.advice import Advice, Adviser
from ..exporters import GgufContainer
from ..tools.quantize_files import Request, Result, quantize_files
from ..tools.summary import summary
from ..utils.messages import format_names, printable, size
from ..utils.tables import print_table
from .common import checked_device, print_advice

_DTYPES = ("bfloat16", "float16", "float32")
_FP4_METHODS = ("nvfp4", "mxfp4")
_WORDS = ("zero_point", "solver", "version", "activation_scheme", "weight_granularity", "effort", "gguf_type")
# Arguments that a .gguf output does not take, and what does their work there.
_INSTEAD_IN_GGUF = {
    "lm_head_bits": """--overrides '{"lm_head": {"gguf_type": "q8_0"}}' sets the head's type.""",
    "embedding_bits": "The embedding gets --gguf-type, or the head's type if they are tied.",
    "kv_cache_quant_targets": "llama.cpp quantizes its cache without saved scales.",
}
_INSTEAD_IN_MLX = {
    "max_size": "`plan --runtime mlx` gives the size of each width.",
    "kv_cache_quant_targets": "mlx-lm quantizes its cache without saved scales.",
    "options": "Those are for a server.",
}


def _arguments(method: str, flags: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value.strip().lower() if name in _WORDS else value for name, value in flags.items()}
    for name in flags.keys() & {"modules_to_not_convert", "kv_cache_quant_targets"}:
        given = [flags[name]] if isinstance(flags[name], str) else flags[name]
        # A regular expression may hold commas of its own.
        arguments[name] = [part for item in given for part in ([item] if item.startswith("re:") else item.split(","))]
    if "overrides" in flags:
        try:
            arguments["overrides"] = json.loads(flags["overrides"])
        except ValueError as error:
            raise ValueError(f"--overrides is not valid JSON: {error}") from None
    if method == "awq":
        if "nbits" in arguments:
            arguments["bits"] = arguments.pop("nbits")
        if "zero_point" in arguments:
            arguments["zero_point"] = {"true": True, "false": False}.get(
                arguments["zero_point"], arguments["zero_point"]
            )
    return arguments


def _config(method: str | None, options: Path | None, flags: dict[str, Any]) -> tuple[ExtConfig, dict[str, str] | None]:
    """The config, and the serving properties if it came from those."""
    by_options = options is not None or (
        method is None and any(n.startswith(("OPTION_QUANTIZE", "OPTION_AWQ", "OPTION_FP8")) for n in os.environ)
    )
    if by_options and method is not None:
        raise ValueError("--options and --method both choose the method; give one")
    method = (method or "hqq").strip().lower()
    if "gguf_type" in flags:
        raise ValueError("--gguf-type needs an output that ends in .gguf")
    if method not in (choices := [name for name in METHODS if name != "fp4"] + list(_FP4_METHODS)):
        raise ValueError(f"--method must be one of {', '.join(choices)}, not {method!r}")
    arguments, given = _arguments(method, flags), method
    if method in _FP4_METHODS:
        method, arguments["format"] = "fp4", method
    if unknown := arguments.keys() - set((ExtConfig if by_options else METHODS[method]).arguments()):
        setter = "serving options (--options or OPTION_* variables)" if by_options else f"--method {given}"
        raise ValueError(f"--{min(unknown).replace('_', '-')} does not go with {setter}")
    if not by_options:
        return METHODS[method](**arguments), None
    properties = serving.read_properties(options)
    return serving.config_from_properties(properties, **arguments), properties


def _gguf_config(arguments: dict[str, Any], like: Path | None) -> GgufConfig:
    if unknown := arguments.keys() - (set(GgufConfig.arguments()) - _INSTEAD_IN_GGUF.keys()):
        hint = _INSTEAD_IN_GGUF.get(name := min(unknown), "Choose with --gguf-type.")
        raise ValueError(f"--{name.replace('_', '-')} does not go with a .gguf output. {hint}")
    if like is not None:
        if arguments.get("fold_scales"):
            raise ValueError("--fold-scales changes the norms, and --like keeps the template's")
        arguments["fold_scales"] = False
    if isinstance(overrides := arguments.get("overrides"), dict):
        for settings in (settings for settings in overrides.values() if isinstance(settings, dict)):
            settings.update({name: value.lower() for name, value in settings.items() if isinstance(value, str)})
    return GgufConfig(**arguments)


def _container(out: Path, to: str | None, like: Path | None, given: dict[str, Any]) -> str | None:
    """The exporter's name, unless the output is a transformers folder."""
    by_suffix = "gguf" if out.suffix.lower() == GgufContainer.suffix else None
    if (to := to.strip().lower() if to else by_suffix) not in (None, "gguf", "mlx"):
        raise ValueError(f"--to must be mlx or gguf, not {to!r}. The convert command writes other formats.")
    if (to == "gguf") != bool(by_suffix):
        raise ValueError(f"--to {to} does not go with the output {out}: a GGUF file, and nothing else, ends in .gguf")
    if like is not None and to != "gguf":
        raise ValueError("--like needs an output that ends in .gguf")
    if to == "mlx" and (name := next((name for name in _INSTEAD_IN_MLX if given.get(name) is not None), None)):
        raise ValueError(f"--{name.replace('_', '-')} does not go with --to mlx. {_INSTEAD_IN_MLX[name]}")
    return to


def run(
    model: str,
    out: Path,
    device: str,
    max_shard_size: str,
    overwrite: bool,
    trust_remote_code: bool,
    method: str | None = None,
    options: Path | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    base: str | None = None,
    like: Path | None = None,
    to: str | None = None,
    **flags: Any,
) -> None:
    config: ExtConfig
    if (to := _container(out, to, like, flags | {"options": options})) == "gguf":
        given = {name: value for name, value in (("method", method), ("options", options)) if value is not None}
        config, properties = _gguf_config(_arguments("", flags | given), like), None
    else:
        config, properties = _config(method, options, flags)
    config.sets_only_backend = False  # the command always quantizes
    config.may_be_served &= to is None
    if dtype is not None and (dtype := dtype.lower()) not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    try:
        split_torch_state_dict_into_shards({}, max_shard_size=max_shard_size)  # now, and not at the end
    except ValueError:
        raise ValueError(f"--max-shard-size must be a size such as 2GB, not {max_shard_size!r}") from None
    device = checked_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    private = [Path(path) for path in (options, flags.get("calibration_data")) if path not in (None, SELF, BUILTIN)]
    request = Request(
        model,
        out,
        config,
        device,
        max_shard_size,
        overwrite,
        trust_remote_code,
        dtype,
        revision,
        variant,
        base,
        private,
        properties,
        to,
        like,
    )
    if (result := quantize_files(request)) is not None:
        _report(request, result)


def _report(request: Request, result: Result) -> None:
    report, out = summary(result.model), request.out.expanduser()
    exporter = result.exporter if isinstance(result.exporter, GgufContainer) else None
    if exporter is None:
        print_table(
            [(what, format_names(names, 4)) for what, names in report.grouped().items()], ["stored as", "layers"]
        )
    else:
        print_table(
            [(kind, format_names(names, 8)) for kind, names in exporter.types.items()], ["stored as", "tensors"]
        )
    for note in (*report.notes, *(exporter.notes if exporter else ())):
        print(printable(note))
    before = sum(header.nbytes for header in result.source.files.headers.values())
    after = sum(path.stat().st_size for path in ([out] if exporter else modelfiles.weight_files(out)))
    sizes = f"{size(before)} to {size(after)} ({after / before:.0%})"
    if result.exporter is None:
        stored = result.model.hf_quantizer.quantization_config.stored["quant_method"]
        print(f"Wrote {request.out} as {stored}: {sizes}, {report.bits_per_weight:.2f} bits a quantized weight.")
    else:
        print(f"Wrote {request.out}: {sizes}.")
    print_advice("What would improve it:", _advice(request, result))
    if result.left_behind and exporter is None:
        print(describe_left_behind(result.left_behind))


def _advice(request: Request, result: Result) -> list[Advice]:
    config = request.config
    if isinstance(config, GgufConfig):
        is_best = config.needs_data or config.effort == "best" or config.gguf_type == "q8_0"
        if is_best or "uncalibrated" in result.model.hf_quantizer.facts:
            return []
        return [Advice({"calibration_data": BUILTIN}, "loses less, in several times the time")]
    allowed = {*config.arguments(), "method"} if request.properties is None else set(ExtConfig.arguments())
    allowed -= {"method", "rotate"} if request.to else set()  # MLX holds neither a trellis nor a rotation
    adviser = Adviser(result.model, result.source.model)
    return [item for item in (*adviser.to_lose_less()[:2], *adviser.to_shrink()) if item.arguments.keys() <= allowed]
