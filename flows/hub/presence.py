"""What the hub knows of each silo's last call."""

from contextlib import suppress
from pathlib import Path

from ...core.record import Record, Unreadable
from ...core.release import release
from ...silos import messages as m


class Presence(Record):
    """A member's last call. It was made when this record's file was last touched."""

    release: str  # empty for the first, which did not say
    protocols: str
    certificate_ends: float

    @property
    def version(self) -> str:
        return f"{self.release or '0.1.0'} (protocol {self.protocols})"

    @property
    def is_behind(self) -> bool:
        return m.outdated(self.protocols) == "silo"

    @property
    def mismatch(self) -> str | None:
        if (behind := m.outdated(self.protocols)) is None:
            return None
        return (
            f"Version mismatch: the {behind} is too old. The silo runs cosilo {self.version} and "
            f"the hub {own_version()}. Upgrade cosilo at the {behind}."
        )


def own_version() -> str:
    return f"{release()} (protocol {','.join(m.PROTOCOLS)})"


def _file(hub: Path, silo: str) -> Path:
    return hub / "presence" / f"{silo}.json"


def presence_of(hub: Path, silo: str) -> Presence | None:
    with suppress(Unreadable):  # the silo's next call mends it
        return Presence.read(_file(hub, silo))
    return None


def last_seen(hub: Path, silo: str) -> float | None:
    file = _file(hub, silo)
    return file.stat().st_mtime if file.exists() else None


def note(hub: Path, silo: str, presence: Presence) -> None:
    with suppress(OSError):
        if presence != presence_of(hub, silo):
            presence.write(_file(hub, silo))
        _file(hub, silo).touch()
