"""Streams a .zst file. The library's own reader takes a file that was cut short for a whole one."""

import io
from typing import IO, Any

# Small, since a block of input can grow a thousandfold.
_INPUT_BLOCK = 1 << 14
# The Pile and others were packed with `--long`.
_LARGEST_WINDOW = 1 << 31


class ZstdReader(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        import zstandard

        self._file = file
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._frame = self._decompressor.decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            block = (self._frame.eof and self._frame.unused_data) or self._file.read(_INPUT_BLOCK)
            if self._frame.eof:
                if not block:
                    return 0
                self._frame = self._decompressor.decompressobj()
            elif not block:
                raise EOFError("the compressed data ends early")
            try:
                self._ready = memoryview(self._frame.decompress(block))
            except self._error as error:
                raise OSError(str(error)) from None
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count
