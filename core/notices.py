"""Telling people by email, webhook or chat, through Apprise.

A notice passes through other people's servers. So it holds only names, a run's id and a status:
never a reason, a count or a result.
"""

import os
from typing import TYPE_CHECKING

from .errors import CosiloError

if TYPE_CHECKING:
    from apprise import Apprise

VARIABLE = "COSILO_NOTIFY"


def recipients() -> "Apprise | None":
    if not (urls := os.environ.get(VARIABLE, "").split()):
        return None
    from apprise import Apprise

    found = Apprise()
    for number, url in enumerate(urls, 1):
        if not found.add(url):  # it is not quoted, since it may hold a password
            raise CosiloError(
                f"Address {number} in {VARIABLE} is not one that Apprise knows. Write one such as "
                "mailtos://user:password@mail.example.org?to=you@example.org or jsons://host/path."
            )
    return found


def notify(title: str, body: str) -> str | None:
    """Gives what went wrong, which must not stop the work that the notice is about."""
    if (found := recipients()) is None or found.notify(body, f"cosilo: {title}"):
        return None
    return f"A notice could not be sent. Check {VARIABLE}, and try `cosilo notify`."
