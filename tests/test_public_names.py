"""The API reference against the package."""

import inspect
from importlib import metadata
from pathlib import Path

import pytest

import hf_quant_ext
import tiny

REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text()


@pytest.mark.parametrize("name", hf_quant_ext.__all__)
def test_the_reference_has_each_name_with_its_signature(name):
    if name in ("Summary", "CheckpointError", "BackendError"):
        assert f"`{name}`" in REFERENCE
        return
    signature = inspect.signature(getattr(hf_quant_ext, name))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert f"`{name}{inspect.Signature(bare)}`" in REFERENCE


def test_the_exported_types_are_those_that_users_get(tmp_path):
    model = tiny.load(hf_quant_ext.HqqExtConfig(axis=0))
    assert isinstance(hf_quant_ext.summary(model), hf_quant_ext.Summary)
    with pytest.raises(hf_quant_ext.BackendError):
        hf_quant_ext.set_backend(model, "cpu")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(hf_quant_ext.CheckpointError):
        hf_quant_ext.convert(tmp_path, tmp_path.with_name("converted"))


def test_the_installed_version_and_vllms_entry_point():
    assert metadata.version("hf-quant-ext") == hf_quant_ext.__version__
    [plugin] = {point for point in metadata.entry_points(group="vllm.general_plugins") if point.name == "hf_quant_ext"}
    assert plugin.value == "hf_quant_ext.integrations.vllm:register" and callable(plugin.load())


def test_one_of_our_modules_can_be_what_first_imports_transformers():
    """Our hooks then run while that module is half loaded."""
    assert tiny.python("from hf_quant_ext.model.structure import Layer; print(Layer.__name__)") == "Layer\n"
