"""The block of memory that holds a plan: words, text and tables, each known by its offset."""

import struct
from collections.abc import Iterable, Sequence


def words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


class Tables:
    def __init__(self, header_bytes: int) -> None:
        self.data = bytearray(header_bytes)

    def add(self, data: bytes, align: int = 8) -> int:
        self.data += bytes(-len(self.data) % align)
        self.data += data
        return len(self.data) - len(data)

    def text(self, text: str) -> int:
        return self.add(text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0", 1)

    def table(self, rows: Iterable[Sequence[int]]) -> tuple[int, int]:
        encoded = [words(row) for row in rows]
        return self.add(b"".join(encoded)), len(encoded)

    def column(self, values: Iterable[int]) -> tuple[int, int]:
        return self.table([value] for value in values)
