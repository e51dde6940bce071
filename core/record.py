"""A small JSON file with a format version."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from .atomic import write_atomically
from .errors import CosiloError


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    format: int = 1  # a subclass raises it when its meaning changes

    @classmethod
    def read(cls, file: Path) -> Self | None:
        try:
            return cls.parse(file.read_bytes(), file)
        except FileNotFoundError:
            return None

    @classmethod
    def read_all(cls, folder: Path, pattern: str = "*.json") -> list[Self]:
        return [record for file in sorted(folder.glob(pattern)) if (record := cls.read(file))]

    @classmethod
    def parse(cls, content: bytes, file: Path) -> Self:
        try:
            if json.loads(content)["format"] > cls.model_fields["format"].default:
                raise CosiloError(f"{file.name} was written by a newer cosilo; upgrade to open it.")
            return cls.model_validate_json(content)
        except (ValueError, KeyError, TypeError):
            raise CosiloError(f"{file.name} is damaged; restore it from a backup.") from None

    def write(self, file: Path) -> None:
        write_atomically(file, self.model_dump_json(indent=1).encode())
