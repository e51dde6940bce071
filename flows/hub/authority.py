"""The hub's own certificate authority, which vouches for the hub and its members and no other."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...silos.messages import Role

SILO_LIFE = timedelta(days=90)
_OWN_LIFE = timedelta(days=20 * 365)
CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_ISSUER = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "cosilo hub authority")])


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    plain = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return plain + certificate.public_bytes(_PEM)


def _certificate(
    subject: x509.Name, key: ec.EllipticCurvePublicKey, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    is_authority = subject == _ISSUER
    return x509.CertificateBuilder(
        _ISSUER, subject, key, x509.random_serial_number(), now - CLOCK_SKEW, now + life
    ).add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)


def _is_due(certificate: x509.Certificate) -> bool:
    """From a third of the way through its life, so that a silo may be away for the rest."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return datetime.now(UTC) > start + (end - start) / 3


class Authority:
    """It renews its own certificate under the same key, so all that it has issued stays valid."""

    def __init__(self, folder: Path) -> None:
        self._folder, file = folder, folder / "authority.pem"
        own: x509.Certificate | None
        if file.exists():
            try:
                key = serialization.load_pem_private_key(content := file.read_bytes(), None)
                own = x509.load_pem_x509_certificate(content)
            except ValueError:
                raise CosiloError(f"{file} is damaged; restore it from a backup.") from None
            assert isinstance(key, ec.EllipticCurvePrivateKey)
        elif next(folder.glob("silos/*.json"), None):
            raise CosiloError(
                f"{file} is lost. Restore it from a backup, or else delete {folder / 'silos'} and "
                "invite every silo again."
            )
        else:
            key, own = ec.generate_private_key(ec.SECP256R1()), None
        if own is None or _is_due(own):
            own = _certificate(_ISSUER, key.public_key(), _OWN_LIFE).sign(key, hashes.SHA256())
            write_atomically(file, _pem(key, own))
        self._key, self.certificate = key, own.public_bytes(_PEM).decode()

    def _issue(
        self,
        name: str,
        key: ec.EllipticCurvePublicKey,
        use: x509.ObjectIdentifier,
        life: timedelta,
        unit: str | None = None,
    ) -> x509.Certificate:
        parts = (NameOID.COMMON_NAME, name), (NameOID.ORGANIZATIONAL_UNIT_NAME, unit)
        subject = x509.Name([x509.NameAttribute(kind, text) for kind, text in parts if text])
        builder = _certificate(subject, key, life)
        return builder.add_extension(x509.ExtendedKeyUsage([use]), True).sign(
            self._key, hashes.SHA256()
        )

    def certify(self, name: str, signing_request: str, role: Role = "silo") -> x509.Certificate:
        """For client use alone, so that no member can pose as the hub. An analyst's says so."""
        unit = None if role == "silo" else role
        try:
            request = x509.load_pem_x509_csr(signing_request.encode())
            key = request.public_key()
            if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey):
                return self._issue(name, key, ExtendedKeyUsageOID.CLIENT_AUTH, SILO_LIFE, unit)
        except ValueError:
            pass
        raise CosiloError("The request for a certificate is not valid.")

    def equip(self, context: ssl.SSLContext) -> None:
        """Give the hub its certificate, a new one if that is due. A running hub takes it too."""
        file = self._folder / "server.pem"
        try:
            due = _is_due(x509.load_pem_x509_certificate(file.read_bytes()))
        except (FileNotFoundError, ValueError):
            due = True
        if due or file.stat().st_mtime < (self._folder / "authority.pem").stat().st_mtime:
            key, use = ec.generate_private_key(ec.SECP256R1()), ExtendedKeyUsageOID.SERVER_AUTH
            own = self._issue("cosilo hub", key.public_key(), use, _OWN_LIFE)
            write_atomically(file, _pem(key, own))
        context.load_cert_chain(file)
        context.load_verify_locations(cadata=self.certificate)

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_OPTIONAL  # enrolment alone comes without one
        self.equip(context)
        return context
