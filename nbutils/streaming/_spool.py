"""Keeps values for several passes: in memory up to a budget, and the rest in an anonymous file."""

import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nbutils._core.sizes import MiB, format_size

_FIRST_PAGE = 2**16
_PAGE = 4 * MiB


class Spool:
    """Values of one dtype. Pages are small at first and are never moved, so growing doubles nothing."""

    def __init__(self, dtype: str, folder: Path | None) -> None:
        self._dtype, self._folder = np.dtype(dtype), folder
        self._pages: list[np.ndarray] = []
        self._file: io.FileIO | None = None
        self._in_memory = self._on_disk = self._capacity = 0

    def __len__(self) -> int:
        return self._in_memory + self._on_disk

    @property
    def memory_bytes(self) -> int:
        return self._capacity * self._dtype.itemsize

    @property
    def disk_bytes(self) -> int:
        return self._on_disk * self._dtype.itemsize

    def append(self, values: np.ndarray, spare_bytes: int) -> None:
        """Add `values`, taking at most `spare_bytes` more memory."""
        ceiling = self.memory_bytes + spare_bytes
        while len(values):
            if self._in_memory == self._capacity:
                size = min(max(_FIRST_PAGE, self.memory_bytes), _PAGE, ceiling - self.memory_bytes)
                if size < self._dtype.itemsize:
                    return self._write(values)
                self._pages.append(np.empty(size // self._dtype.itemsize, self._dtype))
                self._capacity += len(self._pages[-1])
            room = self._pages[-1][self._in_memory - self._capacity :][: len(values)]
            room[:], values = values[: len(room)], values[len(room) :]
            self._in_memory += len(room)

    def _write(self, values: np.ndarray) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            self._file.seek(self.disk_bytes)
            data = values.data.cast("B")
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write values to a temporary file in {str(self._folder or tempfile.gettempdir())!r} "
                f"after {format_size(self.disk_bytes)} ({error.strerror}): pass spill_dir= on a disk with "
                "more room, raise budget=, or use a QuantileSketch",
            ) from error
        self._on_disk += len(values)

    def mark(self) -> tuple[int, int]:
        return self._in_memory, self._on_disk

    def rewind(self, mark: tuple[int, int] = (0, 0)) -> None:
        """Forget all that came after `mark`, and give its memory and disk back."""
        self._in_memory, self._on_disk = mark
        while self._pages and self._capacity - len(self._pages[-1]) >= self._in_memory:
            self._capacity -= len(self._pages.pop())
        if self._file is not None and self._on_disk:
            self._file.truncate(self.disk_bytes)
        elif self._file is not None:
            self._file.close()
            self._file = None

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield every value. A block is valid only until the next one is asked for."""
        left = self._in_memory
        for page in self._pages:
            yield page[:left]
            left -= len(page)
        if self._file is None:
            return
        self._file.seek(0)
        buffer = np.empty(min(self._on_disk, _PAGE // self._dtype.itemsize), self._dtype)
        for start in range(0, self._on_disk, len(buffer)):
            block = buffer[: self._on_disk - start]
            data = block.data.cast("B")
            while data:
                if not (read := self._file.readinto(data)):
                    raise OSError("the temporary file of values was cut short")
                data = data[read:]
            yield block
