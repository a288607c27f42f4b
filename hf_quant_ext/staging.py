"""Builds an output folder beside its place, so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from .workspace import flush


class Stage:
    def __init__(self, out: str | Path) -> None:
        self.out = Path(out).expanduser().resolve()
        self.folder = self.out.with_name(f".{self.out.name}.partial")
        self.pieces, self.result, self._old = (self.folder / name for name in ("pieces", "result", "replaced"))

    def check(self, inputs: Iterable[Path], overwrite: bool) -> None:
        out = self.out
        for path in map(Path.resolve, inputs):
            if out == path or out in path.parents:
                raise ValueError(f"{out} {'is' if out == path else 'holds'} the input {path}, which is never replaced")
        if out.exists() and not out.is_dir():
            raise NotADirectoryError(f"{out} is a file; the output is a folder")
        if out.exists() and any(out.iterdir()):
            if not overwrite:
                raise FileExistsError(f"{out} exists already; --overwrite replaces it")
            if not (out / "config.json").exists():
                raise FileExistsError(f"{out} is not a model folder, so it is not replaced, even with --overwrite")

    @contextlib.contextmanager
    def building(self, settings: str, inputs: list[Path], overwrite: bool) -> Iterator[bool]:
        """Fill `result` inside this. Gives whether `pieces` holds work from an earlier run with the same `settings`."""
        if not self._old.exists():
            self.check(inputs, overwrite)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"another process is writing {self.out}") from None
        with lock:
            if self._old.exists() and not self.out.exists():  # killed between the two renames
                self._old.rename(self.out)
            self.check(inputs, overwrite)
            resumes = self._prepare(settings)
            try:
                yield resumes
                self.check(inputs, overwrite)
                self._publish()
            except BaseException:
                if not any(self.pieces.iterdir()) and not self._old.exists():
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
        shutil.rmtree(self.folder, ignore_errors=True)

    def _prepare(self, settings: str) -> bool:
        record = self.folder / "settings"
        same = record.exists() and record.read_text(errors="replace") == settings
        if not same:
            record.unlink(missing_ok=True)
        for folder in (self.result, self._old, *[self.pieces] * (not same)):
            if folder.exists():
                shutil.rmtree(folder)
        self.result.mkdir()
        self.pieces.mkdir(exist_ok=True)
        if not same:
            record.write_text(settings)
        return any(self.pieces.glob("*.safetensors"))

    def _publish(self) -> None:
        shared = (self.result / "config.json").stat().st_mode
        for path in self.result.rglob("*"):
            if path.is_file():
                os.chmod(path, shared)  # safetensors writes files that only their owner can read
                flush(path)
        if self.out.exists():
            self.out.rename(self._old)
        self.result.rename(self.out)
