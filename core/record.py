"""A small JSON file with a format version."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .atomic import write_atomically
from .errors import CosiloError


class Unreadable(CosiloError):
    """A stored file is damaged, or of a later format."""


def _name(file: Path) -> str:
    return "/".join(file.parts[-3:])  # no more, since a silo's errors reach the coordinator


def damaged(file: Path) -> Unreadable:
    return Unreadable(f"{_name(file)} is damaged; restore it from a backup.")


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
    def survey(cls, folder: Path, pattern: str = "*.json") -> tuple[list[Self], dict[Path, str]]:
        """The records that can be read, and what is wrong with each other file."""
        records: list[Self] = []
        faults = {}
        for file in sorted(folder.glob(pattern)):
            try:
                records += filter(None, [cls.read(file)])
            except Unreadable as error:
                faults[file] = str(error)
        return records, faults

    @classmethod
    def parse(cls, content: bytes, file: Path) -> Self:
        is_newer = False
        try:
            if not (is_newer := json.loads(content)["format"] > cls.model_fields["format"].default):
                return cls.model_validate_json(content)
        except ValidationError as error:
            is_newer = all(fault["type"] == "extra_forbidden" for fault in error.errors())
        except (ValueError, KeyError, TypeError):
            pass
        if is_newer:
            raise Unreadable(f"{_name(file)} was written by a newer cosilo; upgrade to open it.")
        raise damaged(file)

    def write(self, file: Path) -> None:
        write_atomically(file, self.model_dump_json(indent=1).encode())
