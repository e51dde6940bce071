"""All that crosses the wire between the hub and a silo.

A frame is a length, a JSON message of that length, and a payload: arrays on the way to a silo,
masked words on the way back.
"""

import base64
import re
import struct
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from ..core.errors import CosiloError
from ..core.settings import Name, without_defaults
from ..learning.leverage.published import Published
from ..privacy.fixed_point import MAX_EXPONENT
from ..privacy.ring import Layout
from ..privacy.session import SignedKey

# The versions that this release speaks, the oldest first. A release that adds one keeps the last,
# so that hospitals can upgrade on different days.
PROTOCOLS = ("2",)
_TOKEN = "cosilo1"  # with the version of an invitation's format
WITHOUT_TEST = "without test"  # beside the arrays of a sum that may not draw on held-out rows
PROTOCOL_HEADER, RELEASE_HEADER = "Cosilo-Protocol", "Cosilo-Release"
MAX_OPEN_RUNS = 4  # at a silo, where each holds its rows in memory
POLL_SECONDS = 20
MAX_MESSAGE_BYTES = 4 << 20
MAX_PAYLOAD_BYTES = 2_000_000_000  # 500 million float32 parameters
LENGTH = struct.Struct(">I")

Id = Annotated[str, Field(pattern=r"^[0-9a-zA-Z-]{1,64}$")]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]*$", max_length=512)]
Exponent = Annotated[int, Field(ge=-2 * MAX_EXPONENT, le=MAX_EXPONENT)]
Text = Annotated[str, Field(max_length=5000)]
Role = Literal["silo", "analyst"]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_serializer(mode="wrap", when_used="json")
    def _on_the_wire(self, dump: SerializerFunctionWrapHandler) -> Any:
        return without_defaults(self, dump(self), but=("op",))


def frame(message: Message) -> bytes:
    text = message.model_dump_json().encode()
    return LENGTH.pack(len(text)) + text


# Joining


class Token(Message):
    """An invitation. It carries the hub's own CA, so no other authority is ever trusted."""

    name: Name
    host: str
    port: int
    authority: str  # PEM
    secret: str
    role: Role = "silo"

    def text(self) -> str:
        encoded = base64.urlsafe_b64encode(self.model_dump_json().encode())
        return f"{_TOKEN}.{encoded.decode().rstrip('=')}"

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, encoded = "".join(text.split()).partition(".")
        if kind.startswith("cosilo") and kind != _TOKEN and encoded:
            raise CosiloError("Version mismatch: a newer cosilo wrote this invitation. Upgrade.")
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(encoded + "=="))
        except (ValueError, ValidationError):
            raise CosiloError(
                "That is not a whole invitation token. Copy all that `cosilo invite` printed."
            ) from None


def outdated(protocols: str) -> Literal["silo", "hub"] | None:
    """Who must upgrade before this hub can speak with a silo that has these versions."""
    if set(theirs := protocols.split(",")) & set(PROTOCOLS):
        return None
    newer = any(version.isdecimal() and int(version) > int(PROTOCOLS[-1]) for version in theirs)
    return "hub" if newer else "silo"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str, port: int | None = None) -> tuple[str, int]:
    """HOST:PORT, or HOST alone if a `port` is given. An IPv6 address with a port is bracketed."""
    bare = text.count(":") > 1 and "[" not in text
    with suppress(ValueError):
        url = urlsplit(f"//[{text}]" if bare else f"//{text}")
        plain = re.fullmatch(r"[\w.:%\[\]-]+", text) and url.port != 0
        if plain and url.hostname and (port := url.port or port) is not None:
            return url.hostname, port
    raise CosiloError(f"{text!r} is no address. Write HOST:PORT, such as hub.example.org:8443.")


class Enrol(Message):
    name: Name
    secret: Text
    identity: Hex
    signing_request: Text
    tables: list[Text]
    role: Role = "silo"


class Renew(Message):
    signing_request: Text


class Hello(Message):
    tables: list[Text]


class Welcome(Message):
    """The hub's answer. A silo ignores what a later release adds to it."""

    model_config = ConfigDict(extra="ignore")
    time: float
    authority: str  # PEM, which may have been renewed
    host: str  # where the hub is, or is about to move
    port: int


# Requests, from the coordinator


class Proposal(Message):
    """What an operator approves: the study's whole content, and who takes part."""

    study: str  # JSON
    members: dict[Name, Hex]  # each member's public identity


class Propose(Message):
    op: Literal["propose"] = "propose"
    proposal: Proposal
    inspect: bool = False  # also read the table, to tell whether a run could start
    analyst: Name | None = None  # who asks, if not the coordinator


class Open(Message):
    """Start a session of a run. The payload holds the champions, if there are any."""

    op: Literal["open"] = "open"
    run: Id
    session: Id
    proposal: Proposal
    min_silos: int
    min_cell: int
    analyst: Name | None = None


class InSession(Message):
    run: Id
    session: Id


class Join(InSession):
    op: Literal["join"] = "join"
    roster: dict[Name, SignedKey]


class Position(Message):
    analysis: NonNegativeInt
    restart: NonNegativeInt = 0  # how often its list of sums has been begun before
    phase: NonNegativeInt  # the sum's place in the list of its analysis
    step: NonNegativeInt  # how often it has been made before

    def order(self) -> tuple[int, int, int, int]:
        return self.analysis, self.restart, self.phase, self.step


class Attempt(Message):
    """One attempt at one sum. Its first request to a silo carries the state."""

    serial: int
    position: Position
    invited: list[Name]
    # The scales of float32 arrays. Without them, a silo sends only their magnitudes.
    exponents: list[Exponent] | None = Field(None, min_length=1)
    guessed: bool = False  # the scales come from the step before, so the magnitudes go along


class Deal(InSession):
    op: Literal["deal"] = "deal"
    attempt: Attempt


class Contribute(InSession):
    op: Literal["contribute"] = "contribute"
    attempt: Attempt
    kept: Position | None  # the last sum that included this silo
    keys: dict[Name, SignedKey] = {}
    packets: dict[Name, Hex] = {}


class Confirm(InSession):
    op: Literal["confirm"] = "confirm"
    survivors: list[Name]


class Reveal(InSession):
    op: Literal["reveal"] = "reveal"
    signatures: dict[Name, Hex]
    next_serial: int | None = None  # of a sum among the same silos, to deal for at once


class Deliver(Message):
    """The payload is the final model of an analysis."""

    op: Literal["deliver"] = "deliver"
    run: Id
    analysis: NonNegativeInt
    kept: Position | None


class Close(Message):
    op: Literal["close"] = "close"
    run: Id
    finished: bool


Request = Propose | Open | Join | Deal | Contribute | Confirm | Reveal | Deliver | Close


class Asked(Message):
    id: Id
    request: Request = Field(discriminator="op")


# Answers, from a silo


class Verdict(Message):
    op: Literal["verdict"] = "verdict"
    approved: bool
    min_silos: int
    min_cell: int
    runs_left: int | None = None  # under the table's privacy budget
    methods: dict[Text, int] = {}  # the version of each kind in the study


class Offer(Message):
    op: Literal["offer"] = "offer"
    key: SignedKey
    versions: dict[Text, Text]
    methods: dict[Text, int] = {}
    releases: list[Published] = []  # of the table, if the study is to be tested against them


class Dealt(Message):
    op: Literal["dealt"] = "dealt"
    key: SignedKey
    packets: dict[Name, Hex]


class Uploaded(Message):
    """The payload is the masked words."""

    op: Literal["uploaded"] = "uploaded"
    layout: Layout
    repeats: int = 0  # how often this step's noise was drawn again, and so paid for again
    context: Hex | None = None  # of its masks, in a sum that survives dropouts


class Confirmed(Message):
    op: Literal["confirmed"] = "confirmed"
    signature: Hex


class Revealed(Message):
    op: Literal["revealed"] = "revealed"
    shares: dict[Name, Hex]
    dealt: Dealt | None = None


class Done(Message):
    op: Literal["done"] = "done"
    gains: dict[Text, float] = {}  # only if the silo's policy shares its scores


class Refused(Message):
    op: Literal["refused"] = "refused"
    reason: Text
    passing: bool = False  # the cause is on its disk, and says nothing of what was asked


class Absent(Message):
    """The silo has restarted and lost the session; or, from the hub, it did not answer."""

    op: Literal["absent"] = "absent"


Answer = Verdict | Offer | Dealt | Uploaded | Confirmed | Revealed | Done | Refused | Absent


class Answered(Message):
    id: Id
    answer: Answer = Field(discriminator="op")


def is_put_off(answer: Answer) -> bool:
    """Whether the same request is worth sending again later."""
    return isinstance(answer, Absent) or (isinstance(answer, Refused) and answer.passing)
