"""`run` and `serve`: other programs, with `enable()` in force in every Python process that they start."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

# The variables that take the limits to each of the server's processes.
MOST_BYTES, MOST_NEW_TOKENS = "HF_QUANT_EXT_SERVE_BYTES", "HF_QUANT_EXT_SERVE_NEW_TOKENS"
_STARTUP = Path(__file__).with_name("startup")
_SERVER_NEEDS = ("fastapi", "uvicorn", "openai", "pydantic")


def _become(command: list[str]) -> NoReturn:
    """Servers and launchers load the model in processes of their own, so importing us in this one would not do."""
    paths = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_QUANT_EXT_ENABLE": "1"}
    if os.name == "nt":  # its exec does not wait
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _is_module(name: str) -> bool:
    return all(map(str.isidentifier, name.split("."))) and importlib.util.find_spec(name.split(".")[0]) is not None


def run(tool: str, arguments: list[str]) -> NoReturn:
    if tool.endswith(".py") and Path(tool).is_file():
        _become([sys.executable, tool, *arguments])
    # Our own environment's commands come first, also where it has not been activated.
    if found := shutil.which(tool, path=sysconfig.get_path("scripts")) or shutil.which(tool):
        _become([found, *arguments])
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    if not tool.endswith(".py") and _is_module(tool):
        _become([sys.executable, "-m", tool, *arguments])
    raise FileNotFoundError(f"{tool} is not a script, an installed command or a module")


def serve(model: str, host: str, port: int, max_request_mb: int, max_new_tokens: int, arguments: list[str]) -> NoReturn:
    if missing := [name for name in _SERVER_NEEDS if importlib.util.find_spec(name) is None]:
        raise ImportError(f"serve needs {', '.join(missing)}: pip install {' '.join(missing)}")
    if model.startswith("-"):
        raise ValueError(f"MODEL goes before {model}")
    if Path(model).exists() and not (Path(model) / "tokenizer_config.json").is_file():
        raise FileNotFoundError(f"{model} is not a folder with a tokenizer. Save one there with save_pretrained.")
    os.environ.update({MOST_BYTES: str(max_request_mb * 1_000_000), MOST_NEW_TOKENS: str(max_new_tokens)})
    _become(
        [sys.executable, "-m", f"{__package__}.server", "serve", model, "--host", host, "--port", str(port), *arguments]
    )
