"""Masks: AES-256 key streams, under keys that bind all that a sum is about."""

from collections.abc import Mapping

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .identity import Violation
from .ring import BLOCK_BYTES, Stream

_ZEROS = memoryview(bytes(BLOCK_BYTES))


def public_key(private: X25519PrivateKey) -> str:
    return private.public_key().public_bytes_raw().hex()


def agree(private: X25519PrivateKey, public: str) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
    except ValueError:
        raise Violation("A key-agreement key is not valid.") from None


def derive(secret: bytes, context: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=context.encode()).derive(secret)


def mask(secret: bytes, context: str) -> Stream:
    # A key serves one context, and a context one value, so a fixed counter is safe. Without its
    # tag GCM is counter mode (NIST SP 800-38D, 7.1), and OpenSSL runs it twice as fast.
    key = derive(secret, f"mask {context}")
    cipher = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()
    return lambda room: cipher.update_into(_ZEROS[: len(room)], room)


def pairwise_masks(
    name: str, secrets: Mapping[str, bytes], context: str
) -> tuple[list[Stream], list[Stream]]:
    """The masks that a silo adds and those that it subtracts. Its peers do the opposite."""
    return (
        [mask(secret, context) for peer, secret in secrets.items() if name < peer],
        [mask(secret, context) for peer, secret in secrets.items() if name > peer],
    )
