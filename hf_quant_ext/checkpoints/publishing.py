"""Moves a finished model into a folder that may hold an older one, and other things.

At every moment the folder loads as the old model, loads as the new one, or does not load. Nothing is copied, so a full
disk cannot stop it halfway.
"""

import contextlib
import filecmp
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from hf_quant_kernels.files import flush

from ..utils.messages import warn
from . import gate
from .modelfiles import opens_weights
from .superseded import superseded

LOCK = ".hf-quant-ext-lock"
DRAFT = "hf-quant-ext-draft"  # the folder that a model is written into before it is published
_WORK = ".hf-quant-ext-saving-"


@contextlib.contextmanager
def drafting(out: Path, variant: str | None) -> Iterator[Path]:
    """Gives a hidden folder to save into, and then moves what it holds into `out`."""
    if out.name == DRAFT:  # a command's, which publishes it
        yield out
        return
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        with tempfile.TemporaryDirectory(prefix=_WORK, dir=out, ignore_cleanup_errors=True) as work:
            (draft := Path(work, DRAFT)).mkdir()
            yield draft
            gate.check_whole(draft, variant)
            seal(draft)
            publish(draft, out, *superseded(out, draft, variant, str(out)), Path(work, "old"))
        for left in out.glob(f"{_WORK}*"):  # by saves that were killed
            shutil.rmtree(left, ignore_errors=True)


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Saves into one folder take turns. The lock lies in it, so that other machines see it, and is removed after."""
    path = out / LOCK
    while True:
        with path.open("a") as opened, FileLock(path):
            # The save that we waited for has removed its file, and a lock on that one keeps nobody out.
            if not _is_file_at(path, os.fstat(opened.fileno())):
                continue
            try:
                yield
            finally:
                with contextlib.suppress(PermissionError):  # Windows removes no open file
                    path.unlink()
            return


def _is_file_at(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), file)
    except FileNotFoundError:
        return False


def files_under(folder: Path) -> list[Path]:
    """Relative to `folder`. A link counts as a file, whatever it points to."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def seal(folder: Path) -> None:
    """Puts its files on disk, with the permissions of an ordinary new file."""
    ordinary = stat.S_IFREG | (folder.stat().st_mode & 0o666)
    for name in files_under(folder):
        flush(folder / name)
        if (folder / name).stat().st_mode != ordinary:  # safetensors writes files that only their owner can read
            os.chmod(folder / name, ordinary)


def check_room(out: Path, names: list[Path]) -> None:
    for name in names:
        if (out / name).is_dir() and not (out / name).is_symlink():
            raise IsADirectoryError(f"{out / name} is a folder, where the model needs a file")
        for parent in (out / parent for parent in name.parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                raise NotADirectoryError(f"{parent} is a file or a link, where the model needs a folder of its own")


def in_the_way(new: Path, out: Path, replaced: list[Path]) -> list[Path]:
    """Files that are not the old model's, and would be lost under one of the new model's."""
    names = [name for name in files_under(new) if os.path.lexists(out / name) and out / name not in replaced]
    return [out / name for name in names if not ((out / name).exists() and filecmp.cmp(new / name, out / name, False))]


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def publish(new: Path, out: Path, replaced: list[Path], kept: list[Path], trash: Path) -> None:
    """Moves the files of `new` into `out`, and undoes that if it is interrupted.

    Args:
        replaced: The old model's files. They go into `trash`, as do any others that a new file takes the name of.
        kept: Files that must give way and not be lost. They get `.old` after their names.
    """
    names = files_under(new)
    check_room(out, names)
    trash.mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(dir=trash))
    leaving = dict.fromkeys([*kept, *replaced, *(out / name for name in names if os.path.lexists(out / name))])
    # The file that a load starts from leaves first and arrives last. The config is next to it.
    moves = [
        (path, _free_name(path) if path in kept else aside / path.relative_to(out))
        for path in sorted(leaving, key=lambda path: _turn(path.relative_to(out)))
    ]
    moves += [(new / name, out / name) for name in sorted(names, key=_turn, reverse=True)]
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        raise
    for source, target in moves:
        if source in kept:
            warn(f"{source} would have been lost or misread beside the new model, so it is now {target.name}.")


def _turn(name: Path) -> int:
    return 0 if opens_weights(str(name)) else 1 if str(name) == "config.json" else 2
