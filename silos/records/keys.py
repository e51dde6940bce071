"""A silo's secrets. They are made here and stay here."""

import hashlib
import os

from filelock import FileLock

from ...core.atomic import private_folder
from ...core.errors import CosiloError
from ...core.record import Record
from ...privacy.identity import Identity, fingerprint
from ..config import SiloConfig


class Keys(Record):
    identity: str
    rows: str | None = None  # keys the hashes that split rows and tell changes; made on joining


def _keys(config: SiloConfig, joining: bool = False) -> Keys:
    file = private_folder(config.home) / "keys.json"
    with FileLock(config.home / "keys.lock", mode=0o600):
        stored = Keys.read(file)
        if stored is None and not joining and (config.home / "hub.json").exists():
            raise CosiloError(
                f"The silo's keys (.cosilo/{config.name}/keys.json) are lost. Its operator can "
                "restore them with `cosilo silo restore`, or join with a new invitation, which "
                "gives a new fingerprint and new held-out rows."
            )
        keys = stored.model_copy() if stored else Keys(identity=os.urandom(32).hex())
        if joining and keys.rows is None:
            keys.rows = os.urandom(32).hex()
        if keys != stored:
            keys.write(file)
    return keys


def identity(config: SiloConfig, joining: bool = False) -> Identity:
    return Identity(bytes.fromhex(_keys(config, joining).identity))


def own_fingerprint(config: SiloConfig) -> str:
    return fingerprint(identity(config).public)


def row_key(config: SiloConfig) -> bytes:
    """A silo that has only ever rehearsed has nobody to hide its split from, so its key is fixed,
    and a rehearsal gives the same result in any folder."""
    key = _keys(config).rows
    return bytes.fromhex(key) if key else hashlib.sha256(config.name.encode()).digest()
