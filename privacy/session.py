"""A silo's side of the masked sum when nobody may drop out.

This is Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning"
(CCS 2017), with pairwise masks alone: nothing is ever recovered, so a sum is one trip.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from .identity import Identity, Violation, digest, verify
from .masks import agree, pairwise_masks, public_key
from .ring import Words


class SignedKey(NamedTuple):
    key: str
    signature: str


class Session:
    """Fresh keys among a run's members. They live in memory alone, so a restart ends them."""

    def __init__(self, name: str, identity: Identity, members: Mapping[str, str], about: str):
        """`members` holds the pinned identities, and `about` binds the study and the run."""
        self.name, self.identity, self.members = name, identity, members
        self._about = about
        self._private = X25519PrivateKey.generate()
        self._serial = -1
        self._roster: str | None = None
        self.secrets: dict[str, bytes] = {}
        self.offer = self.signed(self._private, about)

    def signed(self, private: X25519PrivateKey, about: str) -> SignedKey:
        key = public_key(private)
        return SignedKey(key, self.identity.sign(digest("key", about, self.name, key)))

    def agreed(
        self, private: X25519PrivateKey, keys: Mapping[str, SignedKey], about: str
    ) -> dict[str, bytes]:
        """A secret for each peer, once its key is shown to come from its pinned identity."""
        if self.name not in keys or keys[self.name].key != public_key(private):
            raise Violation("The list of keys does not hold this silo's own.")
        secrets = {}
        for peer, (key, signature) in keys.items():
            if peer not in self.members:
                raise Violation("The list of keys names a silo that is not an approved member.")
            if peer != self.name:
                verify(peer, self.members[peer], signature, digest("key", about, peer, key))
                secrets[peer] = agree(private, key)
        return secrets

    def join(self, roster: Mapping[str, SignedKey]) -> None:
        if self._roster is not None:
            raise Violation("This session already has its keys.")
        self.secrets = self.agreed(self._private, roster, self._about)
        self._roster = digest("roster", self._about, dict(roster))

    def context(self, serial: int, invited: Sequence[str], about: object) -> str:
        """Names one sum, once. Silos that were shown different things get different masks."""
        if serial <= self._serial:
            raise Violation("The coordinator asked for a sum under masks that were already used.")
        known = {self.name, *self.secrets}
        if list(invited) != sorted(known.intersection(invited)) or self.name not in invited:
            raise Violation("The silos of a sum must be distinct members of the session.")
        if self._roster is None or len(invited) < 2:
            raise Violation("A sum needs at least two silos that have agreed on keys.")
        self._serial = serial
        return digest("sum", self._roster, serial, invited, about)

    def mask(self, words: Words, serial: int, invited: Sequence[str], about: object) -> None:
        context = self.context(serial, invited, [about, words.layout])
        secrets = {peer: self.secrets[peer] for peer in invited if peer != self.name}
        words.mask(*pairwise_masks(self.name, secrets, context))
