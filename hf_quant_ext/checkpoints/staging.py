"""Builds a command's output in a hidden folder, so that it appears only when whole."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from . import gate, modelfiles, publishing

_CARD = "README.md"


def _links(path: Path) -> Iterator[Path]:
    """Every entry that `path` goes through on its way to a file."""
    for _ in range(40):
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


class Stage:
    def __init__(self, out: str | Path) -> None:
        self.out = out = Path(out).expanduser().resolve()
        # A file can only be renamed within one file system.
        self._is_beside = not out.is_dir() or (os.access(out.parent, os.W_OK) and not os.path.ismount(out))
        self.folder = (out.parent if self._is_beside else out) / f".{out.name}.partial"
        names = ("pieces", publishing.DRAFT, "replaced", "trash")
        self.pieces, self.result, self._old, self._trash = (self.folder / name for name in names)
        self.draft = self.result  # what becomes the output

    def _old_model(self) -> list[Path]:
        """The files that `--overwrite` removes."""
        # A run that was killed as it moved files has left a trash folder, and perhaps no config.
        if not self.out.is_dir() or not (modelfiles.config_in(self.out) or self._trash.exists()):
            return []
        return [*modelfiles.all_weight_files(self.out), *modelfiles.side_files(self.out)]

    def check(self, inputs: Iterable[Path], overwrite: bool, new: Sequence[Path] = ()) -> None:
        """`new` names files that the output will have, as far as they are known."""
        out, old, inputs = self.out, self._old_model(), [path.expanduser() for path in inputs]
        if out.exists() and not out.is_dir():
            raise NotADirectoryError(f"{out} is a file; the output is a folder")
        is_here = out == Path.cwd().resolve()
        for path in map(Path.resolve, inputs):
            if out == path or (out in path.parents and not (old or is_here)):
                raise ValueError(f"{out} {'is' if out == path else 'holds'} the input {path}, which is never replaced")
        changed = {*old, out / _CARD, *(out / name for name in new)}
        for given in inputs:
            holds_output = given.resolve() in out.parents  # which is then no part of it
            for file in given.rglob("*") if given.is_dir() else [given]:
                links = list(_links(file))
                if (touched := changed.intersection(links)) and not (holds_output and out in links[0].parents):
                    raise ValueError(f"{touched.pop()} is the input {file}, which is never replaced")
        if not out.exists() or all(path in (self.folder, out / publishing.LOCK) for path in out.iterdir()):
            return
        if not (old or self._trash.exists()):
            if not is_here or modelfiles.side_files(out) or modelfiles.variants(out):
                raise FileExistsError(f"{out} is not a model folder, so it is not replaced, even with --overwrite")
        elif not overwrite:
            raise FileExistsError(f"{out} holds a model already; --overwrite replaces it")
        publishing.check_room(out, list(new))

    @contextlib.contextmanager
    def building(self, settings: str, inputs: list[Path], overwrite: bool, new: list[Path]) -> Iterator[bool]:
        """Fill `result` inside this. Gives whether `pieces` holds work from an earlier run with the same `settings`."""
        if not self._old.exists():
            self.check(inputs, overwrite, new)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"another process is writing {self.out}") from None
        with lock:
            if self._old.exists() and not self.out.exists():  # killed between the two renames
                self._old.rename(self.out)
            self.check(inputs, overwrite, new)
            resumes = self._prepare(settings)
            try:
                yield resumes
                self.check(inputs, overwrite, publishing.files_under(self.result))
                self._publish()
            except BaseException:
                if not (any(self.pieces.iterdir()) or self._old.exists() or self._trash.exists()):
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
        shutil.rmtree(self.folder, ignore_errors=True)

    def keep_card(self) -> None:
        """Brings the output's README along, so that our part is added to it."""
        if (self.out / _CARD).is_file():
            shutil.copyfile(self.out / _CARD, self.result / _CARD)

    def _prepare(self, settings: str) -> bool:
        record = self.folder / "settings"
        same = record.exists() and record.read_text(errors="replace") == settings
        if not same:
            record.unlink(missing_ok=True)
        for folder in (self.result, self._old) if same else (self.result, self._old, self.pieces):
            if folder.exists():
                shutil.rmtree(folder)
        self.result.mkdir()
        self.pieces.mkdir(exist_ok=True)
        if not same:
            record.write_text(settings)
        return any(self.pieces.glob("*.safetensors"))

    def _replaced(self) -> list[Path]:
        has_new_card = (self.out / _CARD).exists() and (self.result / _CARD).exists()
        return [*self._old_model(), *([self.out / _CARD] if has_new_card else [])]

    def _publish(self) -> None:
        out, result = self.out, self.result
        gate.check_whole(result)
        publishing.seal(result)
        if not out.exists():
            result.rename(out)
        elif self._is_beside and out != Path.cwd().resolve() and set(out.iterdir()) <= set(self._replaced()):
            # With nothing else in the folder, no moment need show a part of either model.
            shutil.copymode(out, result)
            out.rename(self._old)
            try:
                result.rename(out)
            finally:
                if not out.exists():
                    self._old.rename(out)
        else:
            with publishing.locked(out):
                replaced = self._replaced()  # a save that we waited for has changed them
                kept = [*publishing.in_the_way(result, out, replaced), *modelfiles.adapter_files(out)]
                publishing.publish(result, out, replaced, kept, self._trash)


class FileStage(Stage):
    """For an output that is one file."""

    def __init__(self, out: str | Path) -> None:
        super().__init__(out)
        self.draft = self.result / self.out.name

    def check(self, inputs: Iterable[Path], overwrite: bool, new: Sequence[Path] = ()) -> None:
        if self.out.is_dir():
            raise IsADirectoryError(f"{self.out} is a folder; the output is one file")
        if self.out in (path.expanduser().resolve() for path in inputs):
            raise ValueError(f"{self.out} is an input, which is never replaced")
        if self.out.exists() and not overwrite:
            raise FileExistsError(f"{self.out} exists already; --overwrite replaces it")

    def _publish(self) -> None:
        publishing.seal(self.result)
        self.draft.replace(self.out)
