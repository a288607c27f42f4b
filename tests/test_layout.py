"""Rules on the source that import-linter cannot hold."""

import ast
from pathlib import Path

import hf_quant_ext
import hf_quant_kernels
import schedule
from hf_quant_ext.formats import CODECS, codecs
from hf_quant_ext.utils import compat

PACKAGE = Path(hf_quant_ext.__file__).parent
TREES = {
    path.relative_to(root).as_posix(): ast.parse(path.read_bytes())
    for root in (PACKAGE, Path(hf_quant_kernels.__file__).parent)
    for path in root.rglob("*.py")
    if path.name != "__init__.py"
}


def files_with(is_found):
    return {name for name, tree in TREES.items() if any(map(is_found, ast.walk(tree)))}


def constants(node):
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}


def compares(node, subjects, names):
    return (
        isinstance(node, ast.Compare) and constants(node) & set(names) and any(s in ast.unparse(node) for s in subjects)
    )


def test_few_files_compare_a_number_format_by_name():
    found = files_with(lambda node: compares(node, ["number"], hf_quant_kernels.NUMBER_FORMATS))
    assert "triton/plans.py" in found and len(found) <= 6


def test_a_formats_name_is_only_in_its_own_file():
    assert not files_with(lambda node: compares(node, ["quant_method", "format", "writer", "codec"], codecs()))
    for codec in CODECS:
        # Some formats share their name with a method or a number format.
        names = {codec.name, *codec.aliases} - {"awq", "fp8", "hqq", "mxfp4"}
        found = files_with(lambda node, names=names: isinstance(node, ast.Constant) and node.value in names)
        # `--help` shows its default without importing torch.
        assert found <= {f"formats/{codec.__module__.rpartition('.')[2]}.py", "cli/commands.py"}


def test_the_engine_never_asks_which_method_it_runs():
    def probes(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "isinstance"):
            return ast.unparse(node.args[0]) in ("config", "self.config")
        return isinstance(node, ast.Attribute) and node.attr == "method"

    def names_an_algorithm(node):
        return isinstance(node, ast.alias) and node.name.lower() in (
            "gptq",
            "awq",
            "smoothquant",
            "hqq",
            "scaling",
            "yaqa",
        )

    engine = {name for name in TREES if name.startswith(("calibration/", "quantization/"))}
    assert len(engine) > 10 and not engine & (files_with(probes) | files_with(names_an_algorithm))


def test_upstreams_private_names_are_spelled_in_one_module():
    def spells(node):
        word = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else None
        return word in compat.REQUIRED or word in compat.OPTIONAL

    assert files_with(spells) == {"utils/compat.py"}


def test_the_schedule_names_only_tests_that_exist():
    for entry in schedule.AT_EVERY_PUSH | schedule.ON_THE_OLDEST:
        file, _, name = entry.partition("::")
        assert f"def {name}(" in (Path(__file__).parent / file).read_text() or not name, entry
