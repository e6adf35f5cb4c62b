"""Writes a token file, which lib/gputrain/datasets/token_file.cpp reads. docs/language-data.md has the format."""

from __future__ import annotations

import json
import os
import shutil
from array import array
from pathlib import Path
from typing import BinaryIO


class TokenWriter:
    """Keeps the tokens in two scratch files until their number is known, since they may not fit in memory."""

    def __init__(self, tokens: BinaryIO, trained: BinaryIO) -> None:
        self.tokens, self.trained = tokens, trained
        self.offsets = array("q", [0])

    def add(self, tokens: list[int], trained: bytes) -> None:
        self.tokens.write(array("i", tokens))
        self.trained.write(trained)

    def end_record(self) -> None:
        self.offsets.append(self.trained.tell())

    def save(self, path: Path, example: str, notes: list[str]) -> None:
        count, start = self.offsets[-1], 8 * len(self.offsets)
        header = {
            "__metadata__": {
                "format": "gputrain-tokens",
                "version": "1",
                "example": example,
                "notes": "\n".join(notes),
            },
            "offsets": {"dtype": "I64", "shape": [len(self.offsets)], "data_offsets": [0, start]},
            "tokens": {"dtype": "I32", "shape": [count], "data_offsets": [start, start + 4 * count]},
            "trained": {"dtype": "U8", "shape": [count], "data_offsets": [start + 4 * count, start + 5 * count]},
        }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text + self.offsets.tobytes())
            for part in (self.tokens, self.trained):
                part.seek(0)
                shutil.copyfileobj(part, file)
            file.flush()
            os.fsync(file.fileno())
