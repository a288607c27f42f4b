"""The plans that tuning chose, on disk: one file for each kind of GPU and release of Triton."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import triton
from filelock import FileLock

from ..faults import warn_once
from ..files import atomic_write
from . import plans
from .plans import Case, LaunchPlan


def path_for(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return home / "hf-quant-ext" / (re.sub(r"[^\w.]+", "-", f"{name} triton {triton.__version__}") + ".json")


def _read(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        if isinstance(saved, dict):
            return saved
        fault: object = "it is not a JSON object"
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        fault = error
    _warn(f"The tuning results in {path} cannot be read ({fault}), so the default tiles are used.")
    return {}


def _warn(message: str) -> None:
    warn_once(f"{message} `hf-quant-ext tune` makes new ones.")


@functools.cache
def _saved(device: torch.device) -> dict[str, Any]:
    return _read(path_for(device))


def saved_plan(case: Case, device: torch.device) -> LaunchPlan | None:
    """Only a plan that tuning could have chosen is taken: other tiles may not cover the layer."""
    if (name := _saved(device).get(str(case))) is None:
        return None
    plan = next((plan for plan in plans.candidates(case) if str(plan) == name), None)
    if plan is None:
        _warn(f"Some tuning results in {path_for(device)} are not for this release, so default tiles are used.")
    return plan


def plan_for(case: Case, device: torch.device) -> LaunchPlan:
    return saved_plan(case, device) or plans.default(case)


def save(case: Case, plan: LaunchPlan, device: torch.device) -> None:
    path = path_for(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")), atomic_write(path) as draft:
        draft.write_text(json.dumps(_read(path) | {str(case): str(plan)}, indent=1), encoding="utf-8")
    forget()


def forget() -> None:
    _saved.cache_clear()
