"""Joining a hub with an invitation, and keeping the certificate fresh."""

from datetime import datetime
from pathlib import Path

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
from .link import NETWORK_ERRORS, TIMEOUT, Link


class HubAddress(Record):
    host: str
    port: int
    authority: str


def _new_key() -> tuple[bytes, str]:
    """A TLS key, and the request to certify it."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    request = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), request


class Membership:
    def __init__(self, config: SiloConfig, rehearsal_folder: Path | None = None) -> None:
        """A rehearsal keeps its short-lived certificate apart from the silo's real one."""
        self.config, self._real = config, rehearsal_folder is None
        folder = rehearsal_folder or config.home
        self._hub, self._certificate = folder / "hub.json", folder / "tls.pem"

    @property
    def joined(self) -> bool:
        return self._hub.exists()

    def join(self, token: m.Token) -> None:
        config = self.config
        if token.name != config.name:
            raise CosiloError(
                f"The invitation is for {token.name!r}, but this silo's file says "
                f"{config.name!r}. Change the name, or ask for another invitation."
            )
        key, request = _new_key()
        enrol = m.Enrol(
            name=config.name,
            secret=token.secret,
            identity=keys.identity(config, joining=self._real).public,
            signing_request=request,
            tables=list(config.tables),
        )
        link = Link(token.host, token.port, token.authority, None)
        try:
            certificate = link.call("/enrol", enrol)
        except NETWORK_ERRORS as error:
            raise CosiloError(link.explain(error)) from None
        finally:
            link.close()
        write_atomically(self._certificate, key, certificate.encode())
        HubAddress(host=token.host, port=token.port, authority=token.authority).write(self._hub)
        if self._real:
            AuditLog(config.home).append("joined", hub=link.address)

    def link(self, timeout: float = TIMEOUT) -> Link:
        if (hub := HubAddress.read(self._hub)) is None:
            raise CosiloError(
                "This silo has not joined a hub. Ask the coordinator for an invitation, then run "
                f"`cosilo silo join {self.config.file.name} TOKEN`."
            )
        try:
            return Link(hub.host, hub.port, hub.authority, self._certificate, timeout)
        except OSError:
            raise CosiloError(
                f"{self._certificate} is missing or damaged. Ask for a new invitation and join "
                "again; this silo's fingerprint stays the same."
            ) from None

    def renewal_time(self) -> datetime:
        """A third of the way through the certificate's life."""
        held = x509.load_pem_x509_certificate(self._certificate.read_bytes())
        start, end = held.not_valid_before_utc, held.not_valid_after_utc
        return start + (end - start) / 3

    def renew(self, link: Link) -> None:
        key, request = _new_key()
        certificate = link.call("/renew", m.Renew(signing_request=request))
        write_atomically(self._certificate, key, certificate.encode())
        AuditLog(self.config.home).append("renewed the certificate")
