"""The commands and their flags."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import __version__
from ..checkpoints.gguf_file import is_gguf

app = typer.Typer(
    help="Quantize Hugging Face models, check what was lost, and run them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, Argument(help="A folder, or a model's name on the Hub.", metavar="MODEL")]
ModelOrGguf = Annotated[str, Argument(help="A folder, a model's name on the Hub, or a .gguf file.", metavar="MODEL")]
Out = Annotated[Path, Argument(help="The folder or .gguf file to write. It appears only when whole.", metavar="OUT")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model that is at OUT. Other files there are kept.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with the model.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 and so on. Default: a GPU if there is one.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def quantize(
    model: Model,
    out: Out,
    method: Annotated[str | None, Option(help="hqq (the default), trellis, awq, w8a8, fp8, nvfp4 or mxfp4.")] = None,
    gguf_type: Annotated[
        str | None,
        Option(help="For OUT.gguf: q4_k (the default), q2_k, Q3_K_M, iq4_xs, Q4_K_M, Q5_K_M, q6_k, q8_0 and others."),
    ] = None,
    like: Annotated[
        Path | None, Option(help="For OUT.gguf, of any architecture: MODEL's float GGUF.", metavar="FLOAT.gguf")
    ] = None,
    to: Annotated[str | None, Option(help="mlx writes a folder for mlx-lm.")] = None,
    nbits: Annotated[
        int | None, Option("--nbits", "--bits", help="hqq: 1 to 6, or 8. Default 4. trellis: 2 to 4. Default 3.")
    ] = None,
    group_size: Annotated[int | None, Option(help="Default 64 for hqq, 128 for awq. -1: one group a row.")] = None,
    axis: Annotated[int | None, Option(help="hqq: 1 (the default) or 0.")] = None,
    zero_point: Annotated[str | None, Option(help="hqq: int, float or none. awq: true or false.")] = None,
    solver: Annotated[str | None, Option(help="hqq: auto, or reference for the hqq library.")] = None,
    target_bits: Annotated[float | None, Option(help="hqq, trellis: an average width, such as 3.5.")] = None,
    max_size: Annotated[str | None, Option(help="hqq, trellis, GGUF: the largest size, such as 4.5GB.")] = None,
    rotate: Annotated[
        bool | None, Option("--rotate", help="hqq, w8a8, nvfp4, mxfp4: loses less, but fewer readers open it.")
    ] = None,
    version: Annotated[str | None, Option(help="awq: gemm, gemv or marlin. All write gemm.")] = None,
    activation_scheme: Annotated[str | None, Option(help="w8a8, fp8: dynamic (the default) or static.")] = None,
    weight_granularity: Annotated[str | None, Option(help="w8a8, fp8: channel or tensor. fp8: also block.")] = None,
    force_static: Annotated[bool | None, Option("--force-static", help="w8a8: keep no layer dynamic.")] = None,
    kv_cache_quant_targets: Annotated[str | None, Option(help="k_proj,v_proj saves scales for an FP8 cache.")] = None,
    quantize_activations: Annotated[
        bool | None, Option("--quantize-activations", help="nvfp4, mxfp4: servers round the inputs too.")
    ] = None,
    modules_to_not_convert: Annotated[
        list[str] | None, Option("--modules-to-not-convert", "--skip", help="Names or patterns to keep. Repeatable.")
    ] = None,
    overrides: Annotated[str | None, Option(help="""JSON, such as '{"down_proj": {"nbits": 8}}'.""")] = None,
    lm_head_bits: Annotated[int | None, Option(help="4 or 8 quantizes the output head.")] = None,
    embedding_bits: Annotated[int | None, Option(help="4 or 8 quantizes the embeddings.")] = None,
    calibration_data: Annotated[str | None, Option(help="builtin, self, a file, a folder or a Hub data set.")] = None,
    effort: Annotated[str | None, Option(help="fast (no calibration), balanced (the default) or best.")] = None,
    fold_scales: Annotated[
        bool | None, Option(help="Loses less, but adapters no longer fit. Default: with data.")
    ] = None,
    calib_size: Annotated[int | None, Option(help="The most samples to calibrate on.")] = None,
    seed: Annotated[int | None, Option(help="Seeds calibration. Default 0.")] = None,
    options: Annotated[Path | None, Option(help="A DJL serving.properties file, in place of --method.")] = None,
    dtype: Annotated[str | None, Option(help="bfloat16, float16 or float32. Default: the model's.")] = None,
    device: Annotated[str, Option(help="Where to solve. cuda gives each rank a GPU of its own.")] = "cpu",
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a Hub model.")] = None,
    variant: Annotated[str | None, Option(help="Which weights to read, such as fp16, if MODEL has several.")] = None,
    base: Annotated[str | None, Option(help="An adapter's base model. Default: the one that it names.")] = None,
    max_shard_size: Annotated[str, Option(help="The largest weight file.")] = "2GB",
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
) -> None:
    """Quantize MODEL into OUT. The model need not fit in memory, and a stopped run resumes.

    MODEL may be quantized already, or be a PEFT adapter, which is merged into its base on the way.
    """
    flags: dict[str, Any] = dict(locals())
    from .quantize import run

    run(**{name: value for name, value in flags.items() if value is not None})


@app.command()
def plan(
    model: Model,
    memory: Annotated[str | None, Option(help="Such as 8GB. Default: all of this GPU's, or this machine's.")] = None,
    context: Annotated[int | None, Option(help="Tokens. Default 8192, or the model's most.", min=1)] = None,
    runtime: Annotated[str, Option(help="transformers, vllm, llama.cpp or mlx.")] = "transformers",
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
) -> None:
    """List what fits in a memory, and the command that makes it. Only MODEL's headers are read."""
    from .plan import run

    run(model, memory, context, runtime, as_json, trust_remote_code)


@app.command()
def convert(
    model: Model,
    out: Out,
    to: Annotated[
        str | None,
        Option(help="compressed-tensors (the default), awq, hqq_ext, mxfp4, mlx, bf16, or gguf for OUT.gguf."),
    ] = None,
    requantize: Annotated[bool, Option("--requantize", help="Round again what the target cannot hold.")] = False,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
) -> None:
    """Rewrite a quantized model, or a qmodel.pt folder, in another format. --to bf16 also merges an adapter."""
    from ..tools.convert import convert

    to = to or ("gguf" if out.suffix.lower() == ".gguf" else "compressed-tensors")
    print(
        convert(model, out, to.lower(), requantize=requantize, overwrite=overwrite, trust_remote_code=trust_remote_code)
    )


@app.command("eval")
def evaluate(
    model: ModelOrGguf,
    against: Annotated[
        str | None,
        Option(help="The model, adapter or float GGUF that it came from. Default: as it records.", metavar="BASE"),
    ] = None,
    text: Annotated[
        Path | None,
        Option(
            "--data", "--text", help="A file or folder of text, pictures or sounds. Default: text of BASE's or ours."
        ),
    ] = None,
    tokens: Annotated[int, Option(help="How many tokens of text to measure on.", min=2)] = 3072,
    plot: Annotated[Path | None, Option(help="Draw the error by layer into this .png, .svg or .pdf file.")] = None,
    card: Annotated[bool, Option("--card", help="Write the figures into MODEL's model card.")] = False,
    as_json: AsJson = False,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Measure what a model lost, say whether that is much, and what would lose less."""
    if is_gguf(model):
        if plot or card:
            raise ValueError(f"--{'plot' if plot else 'card'} needs a model's folder, and does not go with a GGUF file")
        from . import run_gguf

        return run_gguf.evaluate(model, against, text, tokens, as_json, device, trust_remote_code)
    from .evaluate import run

    run(model, against, text, tokens, plot, card, as_json, device, trust_remote_code)


@app.command()
def inspect(model: ModelOrGguf, as_json: AsJson = False, trust_remote_code: Trust = False) -> None:
    """Show a checkpoint's schemes, skips, damage and readers, from its headers. Exits with 1 if it is damaged."""
    from . import inspect_gguf, inspection

    if not (inspect_gguf.run(model, as_json) if is_gguf(model) else inspection.run(model, as_json, trust_remote_code)):
        raise typer.Exit(1)


@app.command()
def generate(
    model: ModelOrGguf,
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, Option(min=1)] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.", min=0)] = 0,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Stream a model's answer to PROMPT."""
    if not prompt.strip():
        raise ValueError("PROMPT is empty")
    if is_gguf(model):
        from . import run_gguf

        return run_gguf.generate(model, prompt, max_new_tokens, temperature, raw, device)
    from .generate import run

    run(model, prompt, max_new_tokens, temperature, raw, device, trust_remote_code)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    model: Model,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in, with no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    max_request_mb: Annotated[int, Option(help="A larger request is refused.", min=1)] = 25,
    max_new_tokens: Annotated[int, Option(help="A request for more is refused.", min=1024)] = 16384,
) -> None:
    """Serve MODEL through OpenAI's API, on our kernels. Other flags after MODEL go to transformers serve."""
    from .running import serve

    serve(model, host, port, max_request_mb, max_new_tokens, context.args)


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def run(
    context: typer.Context,
    tool: Annotated[str, Argument(help="An installed command, a script or a module.", metavar="TOOL [ARGS]...")],
) -> None:
    """Run TOOL, such as lm_eval, so that it opens quantized models on our kernels. Exits with its status."""
    from .running import run

    run(tool, context.args)


@app.command()
def tune(
    model: Model,
    again: Annotated[bool, Option("--again", help="Also time what has been tuned before.")] = False,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Find the fastest Triton tiles for MODEL's layers on this GPU, and save them for later runs."""
    from .tune import run

    run(model, again, device, trust_remote_code)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check and time this machine's kernels. Exits with 1 only if one gives wrong numbers."""
    from .doctor import run

    if not run(as_json):
        raise typer.Exit(1)
