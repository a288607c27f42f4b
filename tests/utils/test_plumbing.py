import pytest

from hf_quant_ext.utils.tables import format_table
from hf_quant_kernels.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(found.name, found.read_text()) for found in tmp_path.iterdir()] == [("file", "old")]
    with atomic_write(path) as draft:
        draft.write_text("new")
    assert [(found.name, found.read_text()) for found in tmp_path.iterdir()] == [("file", "new")]


def test_a_table_keeps_text_as_text_and_folds_without_loss():
    assert format_table([("[red]a", 1), ("\x1b", 22)], ("name", "n")) == "name    n\n[red]a  1\n\\x1b    22"
    folded = format_table([("x" * 50, "y")], width=20)
    assert max(map(len, folded.split("\n"))) <= 20 and folded.count("x") == 50
