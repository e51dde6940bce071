"""A silo's file, which stays in the institution."""

from pathlib import Path
from typing import Self

from pydantic import Field, PrivateAttr

from ..core.settings import Name, Settings
from ..core.toml import load_toml
from .source import Source


class AutoApproval(Settings):
    """`[policy.auto_approve]`: approval in advance, within the rest of the policy."""

    members: dict[Name, str] = Field(
        description="Each trusted silo's fingerprint. Studies among these alone are approved."
    )
    needs_privacy: bool = Field(False, description="Only studies that have `[privacy]`.")


class Policy(Settings):
    """`[policy]`: what this silo takes part in."""

    min_rows: int = Field(5, ge=0, description="The fewest rows in the table, before any filter.")
    min_cell: int = Field(
        5,
        ge=0,
        description="The fewest patients, over all silos, in any level or outcome class. With 1 in "
        "every member's policy, all disclosure checks are off.",
    )
    min_silos: int = Field(3, ge=1, description="The fewest silos in a sum. Never under two.")
    max_epsilon: float = Field(
        10,
        gt=0,
        description="The greatest epsilon of one run and, without a budget, of all runs under one "
        "approval. A delta above 1e-5 is measured as 1e-5.",
    )
    columns: tuple[str, ...] | None = Field(
        None, description="The only columns that a study may use. Default: any."
    )
    kinds: tuple[str, ...] | None = Field(
        None, description="The only kinds of model that a study may fit. Default: any."
    )
    packages: tuple[str, ...] = Field(
        (), description="Installed packages whose models a study may run."
    )
    share_scores: bool = Field(
        False, description="Tell the coordinator how the model scores here against a local one."
    )
    keep_runs: int | None = Field(
        None, ge=1, description="How many runs' models to keep of each study. Default: all."
    )
    auto_approve: AutoApproval | None = Field(None, description="Approval in advance.")


class SiloConfig(Settings):
    """A silo's file."""

    name: Name = Field(description="The name under which the coordinator invites this silo.")
    tables: dict[str, Source] = Field(min_length=1, description="The tables on offer.")
    policy: Policy = Field(Policy(), description="What this silo takes part in.")
    _file: Path = PrivateAttr()

    @classmethod
    def load(cls, file: Path) -> Self:
        config = load_toml(cls, file)
        config._file = file.absolute()
        return config

    @property
    def file(self) -> Path:
        return self._file

    @property
    def folder(self) -> Path:
        """Paths in the file are relative to this."""
        return self._file.parent

    @property
    def home(self) -> Path:
        """Where this silo keeps its keys, approvals, ledger, audit log and models."""
        return self.folder / ".cosilo" / self.name
