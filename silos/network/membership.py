"""Joining a hub with an invitation, and keeping the certificate fresh."""

import time
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from .. import messages as m
from ..config import SiloConfig
from ..records import keys
from ..records.audit import AuditLog
from .link import NETWORK_ERRORS, TIMEOUT, Link, life_of

_MOST_SKEW = 600  # seconds


class HubAddress(Record):
    host: str
    port: int
    authority: str
    other: tuple[str, int] | None = None  # where the hub has said that it is going


def _new_key() -> tuple[bytes, str]:
    """A TLS key, and the request to certify it."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    request = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), request


def _key_of(certificate: str) -> object:
    return x509.load_pem_x509_certificate(certificate.encode()).public_key()


def clock_fault(skew: float) -> str | None:
    if abs(skew) < _MOST_SKEW:
        return None
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    size, unit = next(pair for pair in units if abs(skew) >= 2 * pair[0])
    return (
        f"This machine's clock is {abs(skew) / size:.0f} {unit} "
        f"{'ahead of' if skew > 0 else 'behind'} the hub's. Set it right, or tell the coordinator: "
        "approvals end by it, and the audit log has its times."
    )


class Credentials(ABC):
    """The hub's address and a certificate from it: a silo's, or an analyst's."""

    role: m.Role

    def __init__(self, folder: Path) -> None:
        self._hub, self._certificate = folder / "hub.json", folder / "tls.pem"

    @abstractmethod
    def _join_command(self) -> str: ...

    def _tables(self) -> list[str]:
        return []

    def _note(self, event: str, **facts: Any) -> None:
        """A silo writes the event to its audit log. An analyst has none."""
        return None

    @property
    def joined(self) -> bool:
        return self._hub.exists()

    def _enrol(self, token: m.Token, identity: str = "") -> None:
        key, request = _new_key()
        enrol = m.Enrol(
            name=token.name,
            secret=token.secret,
            identity=identity,
            signing_request=request,
            tables=self._tables(),
            role=self.role,
        )
        link = Link(token.host, token.port, token.authority, None, role=self.role)
        try:
            certificate = link.call("/enrol", enrol)
        except NETWORK_ERRORS as error:
            raise CosiloError(link.explain(error)) from None
        finally:
            link.close()
        write_atomically(self._certificate, key, certificate.encode())
        self._note("joined", hub=link.address)
        HubAddress(host=token.host, port=token.port, authority=token.authority).write(self._hub)

    def address(self) -> HubAddress:
        if (hub := HubAddress.read(self._hub)) is None:
            raise CosiloError(
                f"This {self.role} has not joined a hub. Ask the coordinator for an invitation, "
                f"then run `{self._join_command()} TOKEN`."
            )
        return hub

    def link(self, timeout: float = TIMEOUT, to: tuple[str, int] | None = None) -> Link:
        hub = self.address()
        host, port = to or (hub.host, hub.port)
        try:
            return Link(host, port, hub.authority, self._certificate, timeout, self.role)
        except OSError:
            same = "; this silo's fingerprint stays the same" * (self.role == "silo")
            raise CosiloError(
                f"{self._certificate} is missing or damaged. Ask for a new invitation and join "
                f"again{same}."
            ) from None

    def greet(self, link: Link, tables: list[str]) -> float:
        """Offer tables, and take the hub's news. Gives the seconds that our clock is ahead."""
        welcome = m.Welcome.model_validate_json(link.call("/hello", m.Hello(tables=tables)))
        skew, known, there = (
            time.time() - welcome.time,
            self.address(),
            (welcome.host, welcome.port),
        )
        hub = known.model_copy()
        hub.other = None if there == (hub.host, hub.port) else there
        if _key_of(welcome.authority) == _key_of(known.authority):
            hub.authority = welcome.authority
        if hub != known:
            hub.write(self._hub)
        return skew

    def move(self, host: str, port: int, timeout: float = TIMEOUT) -> None:
        """Dial the hub at another address from now on, if it is indeed there."""
        with closing(self.link(timeout, (host, port))) as link:
            try:
                self.greet(link, self._tables())
            except NETWORK_ERRORS as error:
                raise CosiloError(link.explain(error)) from None
        HubAddress(host=host, port=port, authority=self.address().authority).write(self._hub)
        self._note("followed the hub", hub=link.address)

    def has_followed(self, timeout: float) -> bool:
        """Whether the hub is at the address that it announced."""
        with suppress(CosiloError, OSError):
            if other := self.address().other:
                self.move(*other, timeout=timeout)
                return True
        return False

    def expiry(self) -> datetime:
        return life_of(self._certificate)[1]

    def renewal_time(self) -> datetime:
        """A third of the way through the certificate's life, by the hub's clock."""
        start, end = life_of(self._certificate)
        return start + (end - start) / 3

    def renew(self, link: Link) -> None:
        key, request = _new_key()
        certificate = link.call("/renew", m.Renew(signing_request=request))
        write_atomically(self._certificate, key, certificate.encode())
        self._note("renewed the certificate")


class Membership(Credentials):
    role = "silo"

    def __init__(self, config: SiloConfig, rehearsal_folder: Path | None = None) -> None:
        """A rehearsal keeps its short-lived certificate apart from the silo's real one."""
        super().__init__(rehearsal_folder or config.home)
        self.config, self._real = config, rehearsal_folder is None

    def _join_command(self) -> str:
        return f"cosilo silo join {self.config.file.name}"

    def _tables(self) -> list[str]:
        return list(self.config.tables)

    def _note(self, event: str, **facts: Any) -> None:
        if self._real:
            AuditLog(self.config.home).append(event, **facts)

    def join(self, token: m.Token) -> None:
        if token.role != self.role:
            raise CosiloError("That invitation is an analyst's. Use it with `cosilo join TOKEN`.")
        if token.name != self.config.name:
            raise CosiloError(
                f"The invitation is for {token.name!r}, but this silo's file says "
                f"{self.config.name!r}. Change the name, or ask for another invitation."
            )
        self._enrol(token, keys.identity(self.config, joining=self._real).public)
