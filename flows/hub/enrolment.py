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
ROLES: tuple[m.Role, ...] = ("silo", "analyst")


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
    """The register of the silos, or that of the analysts. No name is in both."""

    def __init__(self, folder: Path, role: m.Role = "silo") -> None:
        self.folder, self.role, self._records = folder, role, folder / f"{role}s"
        self._invitations = folder / ("invitations" if role == "silo" else "invitations/analysts")

    def _record(self, name: str) -> Path:
        return self._records / f"{name}.json"

    def _invitation(self, name: str) -> Path:
        return self._invitations / f"{name}.json"

    def names(self) -> set[str]:
        """All who are invited, have joined, or have been revoked."""
        return {f.stem for own in (self._records, self._invitations) for f in own.glob("*.json")}

    def member(self, name: str) -> Member | None:
        return Member.read(self._record(name))

    def members(self) -> list[Member]:
        return Member.survey(self._records)[0]

    def faults(self) -> dict[str, str]:
        """For each member whose record cannot be read, why."""
        remedy = f"Or invite that {self.role} again, or revoke it."
        found = Member.survey(self._records)[1]
        return {file.stem: f"{fault} {remedy}" for file, fault in found.items()}

    def save(self, member: Member) -> None:
        member.write(self._record(member.name))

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
        if (role := role_of(self.folder, name)) not in (None, self.role):
            raise CosiloError(f"{name} is already the name of one of the {role}s. Choose another.")
        others = {file.stem for file in self._records.glob("*.json")} - {name}
        if len(others) >= MAX_SILOS and sum(not x.revoked for x in self.members()) >= MAX_SILOS:
            raise CosiloError(f"A hub takes at most {MAX_SILOS} {self.role}s. Revoke one first.")
        secret = secrets.token_urlsafe(32)
        invitation = Invitation(secret_hash=_hash(secret), expires=time.time() + 3600 * hours)
        invitation.write(self._invitation(name))
        authority = Authority(self.folder).certificate
        return m.Token(
            name=name,
            host=address.host,
            port=address.port,
            authority=authority,
            secret=secret,
            role=self.role,
        )

    def enrol(self, request: m.Enrol) -> x509.Certificate:
        file = self._invitation(request.name)
        invitation, again = Invitation.read(file), "Ask the coordinator for a new one."
        if not (invitation and hmac.compare_digest(invitation.secret_hash, _hash(request.secret))):
            raise CosiloError(f"This invitation has been used, replaced or revoked. {again}")
        if invitation.expires < time.time():
            raise CosiloError(f"This invitation has expired. {again}")
        certificate = Authority(self.folder).certify(
            request.name, request.signing_request, self.role
        )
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
        certificate = Authority(self.folder).certify(
            member.name, request.signing_request, self.role
        )
        member.certificates = [member.certificates[0], certificate.serial_number]
        self.save(member)
        return certificate

    def revoke(self, name: str) -> None:
        if name not in self.names():
            known = {each for role in ROLES for each in Enrolment(self.folder, role).names()}
            hint = suggestion(name, known) if known else "none has been invited"
            raise CosiloError(f"There is no silo {name!r}, nor such an analyst; {hint}")
        self._invitation(name).unlink(missing_ok=True)
        if name in self.faults():
            self._record(name).unlink()
        if member := self.member(name):
            member.revoked = True
            self.save(member)


def role_of(folder: Path, name: str) -> m.Role | None:
    return next((role for role in ROLES if name in Enrolment(folder, role).names()), None)


def pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()
