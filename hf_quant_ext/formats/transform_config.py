"""compressed-tensors' `transform_config`. We run one kind: a Hadamard transform on a linear layer's inputs."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.scheme import ROTATIONS
from hf_quant_kernels.transforms import rotate

from .base import CheckpointError, Contents, UnsupportedCheckpoint, refuse_unknown
from .targets import Targets, experts_pattern, ignored, patterns

KEY = "transform_config"
_FOLDED = ("weight_input", "weight_output")  # these are in the weights already
_GROUP_KEYS = ("type", "apply", "randomize", "requires_grad", "head_dim", "precision")


class Rotation(NamedTuple):
    name: str  # its group's
    size: int | None  # None: a layer's whole width
    targets: Targets
    ignore: Targets

    @property
    def matrix_name(self) -> str:
        """Under which a layer may store its copy of the matrix."""
        return f"{self.name}_input.weight"


def _listed(names: Any) -> Targets:
    return Targets(dict.fromkeys([names] if isinstance(names, str) else names or (), True))


def _groups(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return (config.get(KEY) or {}).get("config_groups") or {}


def _steps(config: dict[str, Any]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    return [(name, group, step) for name, group in _groups(config).items() for step in group.get("apply") or ()]


def is_online(config: dict[str, Any]) -> bool:
    """Whether a reader must do anything as the model runs."""
    return any(step.get("location") not in _FOLDED for _, _, step in _steps(config))


def parse(config: dict[str, Any]) -> list[Rotation]:
    refuse_unknown(config.get(KEY) or {}, ("config_groups",))
    for name, group in _groups(config).items():
        refuse_unknown(group, _GROUP_KEYS)
        if not group.get("apply"):
            raise UnsupportedCheckpoint(f"a transform, {name!r}, that does not say where it applies ({KEY})")
    rotations = []
    for name, group, step in _steps(config):
        refuse_unknown(step, ("targets", "ignore", "location", "inverse"))
        if step["location"] in _FOLDED and not group.get("requires_grad"):
            continue
        if step["location"] != "input":
            raise UnsupportedCheckpoint(f"a transform at {step['location']!r} ({KEY}); we run them only at 'input'")
        if group["type"] != "hadamard" or group.get("randomize") or group.get("requires_grad"):
            kind = "randomized or trained" if group["type"] == "hadamard" else repr(group["type"])
            raise UnsupportedCheckpoint(f"a {kind} transform ({KEY}); we run only the plain 'hadamard'")
        # Without its inverse in the same layers' weights, it may sit on a module that is no linear layer.
        if not any((x["location"], x["targets"]) == ("weight_input", step["targets"]) for x in group["apply"]):
            raise UnsupportedCheckpoint(f"a transform at 'input' that the same layers' weights do not undo ({KEY})")
        if (size := group.get("head_dim")) is not None and (type(size) is not int or size not in ROTATIONS):
            raise UnsupportedCheckpoint(f"a transform whose head_dim is {size!r} ({KEY})")
        rotations.append(Rotation(name, size, _listed(step["targets"]), _listed(step.get("ignore"))))
    return rotations


def rotation_of(rotations: list[Rotation], names: list[str], classes: list[str]) -> Rotation | None:
    found = [each for each in rotations if each.targets.find(names, classes) and not each.ignore.find(names, classes)]
    if len(found) > 1:
        raise UnsupportedCheckpoint(f"{names[0]} has several transforms on its inputs ({KEY})")
    return found[0] if found else None


def check_matrix(key: str, matrix: Tensor) -> None:
    """Its writer multiplies by the stored matrix, and we do not."""
    if not torch.equal(
        rotate(matrix, len(matrix)).mul_(len(matrix) ** -0.5).round(), torch.eye(len(matrix)).to(matrix.device)
    ):
        raise CheckpointError(f"{key} is not the Hadamard matrix that {KEY} names")


def _whatever_the_prefix(name: str, others: list[str]) -> list[str]:
    """A pattern for a layer that picks none of `others`. vLLM renames the layers in every list but these."""
    found = re.search(r"([^.]+\.\d+\..+|[^.]+)$", name)
    is_alone = found is not None and not any(f".{other}".endswith(f".{found[0]}") for other in others)
    return [rf"re:(.*\.)?{re.escape(found[0])}$"] if found and is_alone else []


def _group(size: int, contents: Contents) -> dict[str, Any]:
    rotated = [name for matrix in contents.matrices if matrix.scheme.rotation == size for name in matrix.names]
    plain = [matrix for matrix in contents.matrices if matrix.scheme.rotation != size]
    names = [name for matrix in plain if matrix.role != "expert" for name in matrix.names]
    ignore = [*ignored(contents), *names, *(pattern for name in names for pattern in patterns(name, contents))]
    ignore += [experts_pattern(matrix.names[0]) for matrix in plain if matrix.role == "expert"]
    names += [
        kept[0] for kept in contents.kept if not any(f".{part}." in f".{kept[0]}." for part in contents.kept_parts)
    ]
    ignore += [pattern for name in names for pattern in _whatever_the_prefix(name, rotated)]
    layers = {"targets": ["Linear"], "ignore": list(dict.fromkeys(ignore))}
    steps = [layers | {"location": "input", "inverse": False}, layers | {"location": "weight_input", "inverse": True}]
    return {"type": "hadamard", "head_dim": size, "randomize": False, "precision": "torch.float32", "apply": steps}


def describe(contents: Contents) -> dict[str, Any]:
    """The part of a `quantization_config`. No matrix is stored, since its size says what it is."""
    sizes = sorted({matrix.scheme.rotation for matrix in contents.matrices if matrix.scheme.rotation})
    return {KEY: {"config_groups": {f"rotation_{size}": _group(size, contents) for size in sizes}}} if sizes else {}
