"""One HTTPS connection to the hub, dialled out, directly or through the proxy in HTTPS_PROXY."""

import base64
import http.client
import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import numpy as np
from cryptography import x509

from ...core.errors import CosiloError
from ...core.release import release
from ...privacy.ring import Words, size_in_bytes
from .. import messages as m

NETWORK_ERRORS = (OSError, http.client.HTTPException)
_SMALL = 1 << 16  # bytes that are quicker sent in one piece
_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for not yet valid, and expired
TIMEOUT = m.POLL_SECONDS + 10


class HubRefusal(CosiloError):
    """The hub was reached, and said no."""


def life_of(certificate: Path) -> tuple[datetime, datetime]:
    held = x509.load_pem_x509_certificate(certificate.read_bytes())
    return held.not_valid_before_utc, held.not_valid_after_utc


def _proxy(setting: str) -> tuple[tuple[str, int], dict[str, str]]:
    """A proxy's address, and the headers that log in to it."""
    with suppress(ValueError):
        url = urlsplit(setting if "//" in setting else f"http://{setting}")
        if url.scheme == "http" and url.hostname and "@" not in url.path + url.query + url.fragment:
            login = f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
            header = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
            return (url.hostname, url.port or 80), header if url.username else {}
    raise CosiloError(
        "HTTPS_PROXY is not of the form http://user:password@host:port. "
        "Percent-encode any / # ? or @ in the password."
    )


class Link:
    def __init__(
        self,
        host: str,
        port: int,
        authority: str,
        certificate: Path | None,
        timeout: float = TIMEOUT,
        role: m.Role = "silo",
    ) -> None:
        self.address, self._certificate, self._role = m.address(host, port), certificate, role
        # The pinned authority gives a server certificate to the hub alone, whatever its address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=authority)
        if certificate is not None:
            context.load_cert_chain(certificate)
        proxy = None if proxy_bypass(self.address) else getproxies().get("https")
        first_hop, headers = _proxy(proxy) if proxy else ((host, port), {})
        self.proxy = proxy and "{}:{}".format(*first_hop)
        self._http = http.client.HTTPSConnection(*first_hop, timeout=timeout, context=context)
        if proxy:
            self._http.set_tunnel(self.address.rpartition(":")[0], port, headers)

    def close(self) -> None:
        self._http.close()

    def post(
        self, path: str, parts: Sequence[bytes | memoryview], words: Words | None = None
    ) -> http.client.HTTPResponse:
        size = sum(map(len, parts)) + (size_in_bytes(words.layout) if words else 0)
        body = chain(parts, words.buffers() if words else ())
        headers = {m.PROTOCOL_HEADER: ",".join(m.PROTOCOLS), m.RELEASE_HEADER: release()}
        headers["Content-Length"] = str(size)
        self._http.request("POST", path, b"".join(body) if size < _SMALL else body, headers)
        response = self._http.getresponse()
        if 400 <= response.status < 500:
            raise HubRefusal(response.read(2000).decode(errors="replace"))
        if response.status >= 500:
            raise http.client.HTTPException(f"the hub answered {response.status}")
        return response

    def call(self, path: str, message: m.Message) -> str:
        return self.post(path, [message.model_dump_json().encode()]).read().decode()

    def exchange(
        self, answer: Sequence[bytes | memoryview], words: Words | None = None
    ) -> tuple[m.Asked, memoryview] | None:
        """Hand in the last answer, if any, and wait a while for the next request."""
        response = self.post("/exchange", answer, words)
        if not (total := response.length or 0):
            response.read()
            return None
        (length,) = m.LENGTH.unpack(_exactly(response, m.LENGTH.size))
        rest = total - m.LENGTH.size - length
        if length > m.MAX_MESSAGE_BYTES or not 0 <= rest <= m.MAX_PAYLOAD_BYTES:
            raise HubRefusal("The hub sent a message over the limit of size.")
        text, payload = _exactly(response, length), _exactly(response, rest)
        try:
            return m.Asked.model_validate_json(bytes(text)), payload
        except ValueError:
            raise HubRefusal(
                f"The hub sent a message that cosilo {release()} does not know. Upgrade this silo."
            ) from None

    def explain(self, error: Exception) -> str:
        """A network error in words, with its remedy."""
        route = f" through the proxy {self.proxy}" if self.proxy else ""
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        now, ends = datetime.now(UTC), self._certificate and life_of(self._certificate)[1]
        own = f"this {self._role}"
        clock = f"this machine's clock, which says {now:%Y-%m-%d %H:%M} UTC"
        if getattr(error, "verify_code", None) in _OUT_OF_DATE:
            cause = f"its certificate is not valid now. Check {clock}, or ask for a new invitation"
        elif isinstance(error, ssl.SSLCertVerificationError):
            cause = (
                f"the server is not the hub that invited {own}. If a proxy inspects TLS, exempt "
                "this address"
            )
        elif ends and ends < now:
            cause = (
                f"{own}'s certificate expired on {ends:%Y-%m-%d}. If {clock}, is right, ask "
                "the coordinator for a new invitation and join again; your approvals stay"
            )
        elif isinstance(error, ssl.SSLError) and "CERTIFICATE" in str(error.reason):
            cause = f"it refused {own}'s certificate. Ask the coordinator for a new invitation"
        elif self.proxy:
            cause = (
                f"{text}. Check HTTPS_PROXY, which holds any login as http://user:password@host:"
                "port, and that the proxy allows CONNECT to the hub's port"
            )
        else:
            cause = (
                f"{text}. Ask the coordinator whether the hub is up, and check that the firewall "
                "lets this machine dial out to that port, or set HTTPS_PROXY"
            )
        return f"Cannot reach the hub at {self.address}{route}: {cause}."


def _exactly(response: http.client.HTTPResponse, size: int) -> memoryview:
    content = np.empty(size, np.uint8).data  # NumPy asks for huge pages, which fill much faster
    if size and response.readinto(content) != size:
        raise http.client.IncompleteRead(b"")
    return content
