"""Who has been invited to the hub, who has joined, and who has been revoked."""

import hashlib
import hmac
import secrets
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from ...core.errors import CosiloError
from ...core.record import Record
from ...core.settings import check_name, suggestion
from ...learning.method.study import MAX_SILOS
from ...silos import messages as m
from .authority import Authority

INVITATION_HOURS = 72.0


class Address(Record):
    """Where silos reach the hub."""

    host: str
    port: int


class Invitation(Record):
    secret_hash: str
    expires: float


class Member(Record):
    name: str
    identity: str
    tables: list[str]
    certificates: list[int]  # serial numbers: the one in use, and its successor while renewing
    revoked: bool = False
    # After a restore: a certificate that was issued since this time is the silo's own too.
    unsure_since: float | None = None


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Enrolment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _file(self, kind: str, name: str) -> Path:
        return self.folder / kind / f"{name}.json"

    def member(self, name: str) -> Member | None:
        return Member.read(self._file("silos", name))

    def members(self) -> list[Member]:
        return Member.survey(self.folder / "silos")[0]

    def faults(self) -> dict[str, str]:
        """For each silo whose record cannot be read, why."""
        remedy = "Or invite that silo again, or revoke it."
        found = Member.survey(self.folder / "silos")[1]
        return {file.stem: f"{fault} {remedy}" for file, fault in found.items()}

    def save(self, member: Member) -> None:
        member.write(self._file("silos", member.name))

    def announce(self, host: str, port: int) -> None:
        Authority(self.folder)
        address, file = Address(host=host, port=port), self.folder / "address.json"
        if Address.survey(self.folder, file.name)[0] != [address]:  # it has moved
            address.write(file)
            (self.folder / "destination.json").unlink(missing_ok=True)

    def move(self, host: str, port: int) -> None:
        """Tell silos, as they next call, where the hub is going to be."""
        Address(host=host, port=port).write(self.folder / "destination.json")

    def address(self) -> Address:
        if (address := Address.read(self.folder / "address.json")) is None:
            raise CosiloError("The hub has no address yet. Start it once with `cosilo up`.")
        return address

    def destination(self) -> Address:
        """Where the hub is about to move, or else where it is."""
        return Address.read(self.folder / "destination.json") or self.address()

    def invite(self, name: str, hours: float = INVITATION_HOURS) -> m.Token:
        """A later invitation replaces an earlier one of the same name."""
        try:
            check_name(name)
        except ValueError as error:
            raise CosiloError(f"{error}.") from None
        address = self.address()
        others = {file.stem for file in (self.folder / "silos").glob("*.json")} - {name}
        if len(others) >= MAX_SILOS and sum(not x.revoked for x in self.members()) >= MAX_SILOS:
            raise CosiloError(f"A hub takes at most {MAX_SILOS} silos. Revoke one first.")
        secret = secrets.token_urlsafe(32)
        invitation = Invitation(secret_hash=_hash(secret), expires=time.time() + 3600 * hours)
        invitation.write(self._file("invitations", name))
        authority = Authority(self.folder).certificate
        return m.Token(
            name=name, host=address.host, port=address.port, authority=authority, secret=secret
        )

    def enrol(self, request: m.Enrol) -> x509.Certificate:
        file = self._file("invitations", request.name)
        invitation, again = Invitation.read(file), "Ask the coordinator for a new one."
        if not (invitation and hmac.compare_digest(invitation.secret_hash, _hash(request.secret))):
            raise CosiloError(f"This invitation has been used, replaced or revoked. {again}")
        if invitation.expires < time.time():
            raise CosiloError(f"This invitation has expired. {again}")
        certificate = Authority(self.folder).certify_silo(request.name, request.signing_request)
        file.unlink()
        self.save(
            Member(
                name=request.name,
                identity=request.identity,
                tables=request.tables,
                certificates=[certificate.serial_number],
            )
        )
        return certificate

    def renew(self, member: Member, request: m.Renew) -> x509.Certificate:
        """The old certificate holds until the new one is first used."""
        certificate = Authority(self.folder).certify_silo(member.name, request.signing_request)
        member.certificates = [member.certificates[0], certificate.serial_number]
        self.save(member)
        return certificate

    def revoke(self, name: str) -> None:
        known = {file.stem for file in self.folder.glob("[si]*/*.json")}
        if name not in known:
            hint = suggestion(name, known) if known else "none has been invited"
            raise CosiloError(f"There is no silo {name!r}; {hint}")
        self._file("invitations", name).unlink(missing_ok=True)
        if name in self.faults():
            self._file("silos", name).unlink()
        if member := self.member(name):
            member.revoked = True
            self.save(member)


def pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()
