"""The vLLM plugin. vLLM calls `register` in each of its processes, whether or not a model needs us."""

import importlib
import logging


def register() -> None:
    for part in ("hqq", "cpu_kernel"):
        try:
            importlib.import_module(f"{__name__}.{part}").register()
        except Exception as error:  # a vLLM with other interfaces must start as if we were not installed
            message = (
                f"hf-quant-ext's {part} support does not fit this vLLM and is off ({type(error).__name__}: {error})"
            )
            logging.getLogger("vllm.hf_quant_ext").warning(message)
