"""A silo's long-lived signing identity, and the digests that are signed."""

import hashlib
import json

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ..core.errors import CosiloError


class Violation(CosiloError):
    """A request that the protocol does not allow."""


def digest(purpose: str, *parts: object) -> str:
    """A hash of JSON values. The purpose keeps one kind of digest from passing for another."""
    text = json.dumps(["cosilo 1", purpose, *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def fingerprint(public: str) -> str:
    """128 bits of a public identity, in groups that operators can read to each other."""
    whole = digest("fingerprint", public)
    return "-".join(whole[i : i + 4] for i in range(0, 32, 4))


class Identity:
    def __init__(self, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw().hex()

    def sign(self, statement: str) -> str:
        return self._key.sign(statement.encode()).hex()


def verify(name: str, public: str, signature: str, statement: str) -> None:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), statement.encode())
    except (InvalidSignature, ValueError):
        raise Violation(
            f"A signature said to be from {name} does not match its approved identity."
        ) from None
