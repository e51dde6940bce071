"""The masked sum that survives dropouts: Bonawitz et al. (CCS 2017), figure 4, actively secure.

The session's keys serve as the paper's encryption keys, so its first two rounds are one here.

    deal     a fresh masking key and a self-mask seed, Shamir-shared among the invited silos
    mask     pairwise masks with all that dealt, and the self mask
    confirm  sign the one list of silos whose uploads were included
    reveal   for each survivor a share of its seed, for each other dealer a share of its key

Dealing depends on no value, so it can travel with the sum before. What a sum is about is bound
later, by its masks and its survivor list.
"""

import os
from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from . import shamir
from .identity import Violation, digest, verify
from .masks import agree, derive, mask, pairwise_masks
from .ring import Words
from .session import Session, SignedKey

_NONCE = bytes(12)  # each key seals one packet


def least_threshold(silos: int) -> int:
    """Above two thirds, so that two survivor lists cannot both be signed (the paper's 6.2)."""
    return 2 * silos // 3 + 1


class RecoverableSum:
    """One silo's part in one sum. Each step can be taken once, in order."""

    def __init__(self, session: Session, serial: int, invited: Sequence[str], threshold: int):
        if not least_threshold(len(invited)) <= threshold <= len(invited):
            raise Violation("The threshold of a sum must be above two thirds of its silos.")
        self._session, self._invited, self._threshold = session, invited, threshold
        self.terms = serial, list(invited), threshold
        self._dealing = session.context(serial, invited, ["dealing", threshold])
        self.context = ""  # of its masks
        self._private, self._seed = X25519PrivateKey.generate(), os.urandom(32)
        self._shares: dict[str, bytes] = {}  # by dealer: a share of its key, then of its seed
        self._steps = iter(["deal", "mask", "confirm", "reveal"])
        self.survivors: Sequence[str] = ()

    def _step(self, name: str) -> None:
        if next(self._steps, None) != name:
            self._steps = iter([])
            raise Violation(f"The coordinator asked for the step {name!r} twice, or out of turn.")

    def _require(self, names: Sequence[str], among: Sequence[str], what: str) -> None:
        distinct = list(names) == sorted(set(names).intersection(among))
        if not distinct or len(names) < self._threshold:
            self._steps = iter([])
            raise Violation(f"The {what} must name at least {self._threshold} silos of this sum.")

    def _seal(self, dealer: str, holder: str) -> AESGCM:
        secret = self._session.secrets[holder if dealer == self._session.name else dealer]
        return AESGCM(derive(secret, f"shares {self._dealing} {dealer} {holder}"))

    def deal(self) -> tuple[SignedKey, dict[str, str]]:
        self._step("deal")
        name, holders = self._session.name, len(self._invited)
        keys = shamir.split(self._private.private_bytes_raw(), self._threshold, holders)
        seeds = shamir.split(self._seed, self._threshold, holders)
        shares = {h: key + seed for h, key, seed in zip(self._invited, keys, seeds, strict=True)}
        self._shares[name] = shares.pop(name)
        packets = {
            holder: self._seal(name, holder).encrypt(_NONCE, share, None).hex()
            for holder, share in shares.items()
        }
        return self._session.signed(self._private, self._dealing), packets

    def mask(
        self, words: Words, keys: Mapping[str, SignedKey], packets: Mapping[str, str], about: object
    ) -> None:
        self._step("mask")
        name = self._session.name
        self._require(sorted(keys), self._invited, "list of dealers")
        secrets = self._session.agreed(self._private, keys, self._dealing)
        try:
            self._shares |= {
                dealer: self._seal(dealer, name).decrypt(
                    _NONCE, bytes.fromhex(packets[dealer]), None
                )
                for dealer in secrets
            }
        except (InvalidTag, KeyError, ValueError):
            raise Violation("A peer's shares were changed or withheld on their way.") from None
        self.context = digest("masks", self._dealing, about, words.layout)
        plus, minus = pairwise_masks(name, secrets, self.context)
        words.mask([*plus, mask(self._seed, self.context)], minus)

    def _statement(self) -> str:
        return digest("survivors", self.context, sorted(self._shares), self.survivors)

    def confirm(self, survivors: Sequence[str]) -> str:
        self._step("confirm")
        self._require(survivors, list(self._shares), "survivor list")
        self.survivors = survivors
        return self._session.identity.sign(self._statement())

    def reveal(self, signatures: Mapping[str, str]) -> dict[str, str]:
        """One share a dealer, never both kinds."""
        self._step("reveal")
        self._require(sorted(signatures), self.survivors, "signed survivor list")
        statement = self._statement()
        for signer, signature in signatures.items():
            verify(signer, self._session.members[signer], signature, statement)
        cut = shamir.SHARE_BYTES
        return {
            dealer: (shares[cut:] if dealer in self.survivors else shares[:cut]).hex()
            for dealer, shares in self._shares.items()
        }


def unmask(
    total: Words,
    context: str,
    invited: Sequence[str],
    keys: Mapping[str, SignedKey],
    survivors: Sequence[str],
    revealed: Mapping[str, Mapping[str, str]],
) -> None:
    """At the coordinator: take off the survivors' self masks, and what dropouts left behind."""
    places = {holder: invited.index(holder) for holder in revealed}
    plus, minus = [], []
    for dealer in keys:
        secret = shamir.combine(
            {places[holder]: bytes.fromhex(given[dealer]) for holder, given in revealed.items()}
        )
        if dealer in survivors:
            minus.append(mask(secret, context))
        else:  # add the masks that it would have added
            private = X25519PrivateKey.from_private_bytes(secret)
            secrets = {peer: agree(private, keys[peer].key) for peer in survivors}
            added, subtracted = pairwise_masks(dealer, secrets, context)
            plus += added
            minus += subtracted
    total.add(plus, minus)
