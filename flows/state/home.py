"""Where the coordinator keeps its state."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from ...core.atomic import private_folder, require_owner
from ...core.errors import CosiloError


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def default(cls) -> "Home":
        path = Path(os.environ.get("COSILO_HOME") or user_data_path("cosilo")).expanduser()
        try:
            for own in ("hub", "runs"):
                require_owner(path / own)
            return cls(private_folder(path.absolute()))
        except OSError as error:
            raise CosiloError(
                f"Cannot make the folder {path}: {error.strerror}. Set COSILO_HOME to another."
            ) from None

    @property
    def hub(self) -> Path:
        return self.path / "hub"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def analyst(self) -> Path:
        """The credentials with which this machine uses another's hub."""
        return self.path / "analyst"

    @property
    def is_analysts(self) -> bool:
        return (self.analyst / "hub.json").exists()

    def result(self, run: str) -> Path:
        return self.runs / run / "result.json"

    def folder(self, name: str) -> Path:
        return private_folder(self.path / name)

    def lock(self, name: str) -> FileLock:
        """The operating system frees it when its holder dies, so it also tells who is alive."""
        return FileLock(self.folder("locks") / name, thread_local=False)

    def is_locked(self, name: str) -> bool:
        """With a shared lock, so that two who ask at once do not take each other for holders."""
        try:
            with (self.folder("locks") / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
