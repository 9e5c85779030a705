"""Records in a temporary file. Unlike a memory map's pages, they stay out of resident memory."""

import tempfile
import threading
import weakref

from uc_jax import _checks

MAX_BYTES = 2**36


class Spool:
    """Byte strings, each written once and read by its index, from any thread."""

    def __init__(self, name: str) -> None:
        self._name, self._ends, self._lock = name, [0], threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, record: bytes) -> int:
        """Writes a record, and returns its index. All are written before any is read."""
        self._ends.append(self._ends[-1] + len(record))
        _checks.at_most(f"the size of {self._name} in bytes", self._ends[-1], MAX_BYTES)
        try:
            self._file.write(record)
        except OSError as error:
            raise OSError(error.errno, error.strerror, tempfile.gettempdir()) from error
        return len(self._ends) - 2

    def read(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self._ends[index])
            return self._file.read(self._ends[index + 1] - self._ends[index])
