"""The hub as an analyst uses it: each command is a request or two over mutual TLS."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..core import notices
from ..core.errors import CosiloError
from ..flows.state.events import EVENT, Event, Note, Started
from ..flows.state.home import Home
from ..learning.method.study import Study
from ..learning.model import Model
from ..result import Result
from ..silos import messages as m
from ..silos.network.link import NETWORK_ERRORS, TIMEOUT
from ..silos.network.membership import Credentials
from .messages import Bookmark, Lookup, News, Preface, ReportFiles, Resumption, Submission

_SLOW_SECONDS = 900  # for silos to read their tables, or a run to begin
_GREETING_SECONDS = 3600
_PATIENCE_SECONDS, _PAUSE_SECONDS = 600, 2  # while a run's hub cannot be reached


class Unreachable(CosiloError):
    """The hub cannot be reached. Unlike a refusal, that may pass."""


class RemoteHub(Credentials):
    role = "analyst"

    def __init__(self, home: Home) -> None:
        super().__init__(home.analyst)
        self._home, self._next_greeting = home, 0.0

    def _join_command(self) -> str:
        return "cosilo join"

    def join(self, token: m.Token) -> None:
        if token.role != self.role:
            raise CosiloError(
                "That invitation is a silo's, for `cosilo silo join`. An analyst's comes from "
                "`cosilo invite NAME --analyst`."
            )
        if self._home.hub.exists():
            raise CosiloError(
                f"{self._home.path} is a coordinator's home. Set COSILO_HOME to another folder."
            )
        self._enrol(token)
        self.keep_fresh()

    def keep_fresh(self) -> None:
        """Take the hub's news, follow it if it has moved, and renew the certificate when due."""
        if time.monotonic() < self._next_greeting:
            return
        # Of two renewals at once, only the later would hold.
        with self._home.lock("analyst"), closing(self.link()) as link:
            try:
                if time.time() - self.greet(link, []) > self.renewal_time().timestamp():
                    self.renew(link)
            except NETWORK_ERRORS as error:
                if not self.has_followed(TIMEOUT):
                    raise Unreachable(link.explain(error)) from None
        self._next_greeting = time.monotonic() + _GREETING_SECONDS

    @contextmanager
    def asking(
        self, command: str, message: m.Message, timeout: float = _SLOW_SECONDS
    ) -> Iterator[HTTPResponse]:
        self.keep_fresh()
        with closing(self.link(timeout)) as link:
            try:
                yield link.post(f"/analyst/{command}", [message.model_dump_json().encode()])
            except NETWORK_ERRORS as error:
                self._next_greeting = 0
                raise Unreachable(link.explain(error)) from None

    def _ask(self, command: str, message: m.Message, timeout: float = _SLOW_SECONDS) -> bytes:
        with self.asking(command, message, timeout) as response:
            return response.read()

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self._ask("status", m.Message())))

    def check(self, study: Study) -> bytes:
        """The silos' readiness, as JSON."""
        return self._ask("check", Submission(study=study.model_dump_json()))

    def model(self, reference: str) -> tuple[Model, str]:
        line, _, content = self._ask("model", _lookup(reference)).partition(b"\n")
        return Model.from_bytes(content), Preface.model_validate_json(line).uri

    def report(self, run: str) -> dict[str, bytes]:
        texts = ReportFiles.model_validate_json(self._ask("report", _lookup(run))).texts
        return {Path(name).name: text.encode() for name, text in texts.items()}

    def cancel(self, run: str) -> str:
        return Bookmark.model_validate_json(self._ask("cancel", _lookup(run))).run

    def run(self, study: Study, registers: bool, show: Callable[[Event], None]) -> Result:
        notices.recipients()  # a wrong address is named now
        submission = Submission(study=study.model_dump_json(), registers=registers)
        return self._follow(Bookmark.model_validate_json(self._ask("run", submission)), show)

    def resume(self, run: str, asked: float, show: Callable[[Event], None]) -> Result:
        """One that is still under way is followed, and one that has finished gives its result."""
        self.keep_fresh()  # first, since the time that it takes is part of the age
        resumption = Resumption(name=_lookup(run).name, age=max(time.time() - asked, 0))
        return self._follow(Bookmark.model_validate_json(self._ask("resume", resumption)), show)

    def _news(self, mark: Bookmark, show: Callable[[Event], None]) -> News:
        """A run goes on without its analyst, so a link that is cut is dialled again."""
        give_up = None
        while True:
            try:
                return News.model_validate_json(self._ask("follow", mark, TIMEOUT))
            except Unreachable as error:
                if give_up is None:
                    give_up = time.monotonic() + _PATIENCE_SECONDS
                    show(Note(text="The connection to the hub was lost. Dialling again."))
                if time.monotonic() > give_up:
                    again = f"To follow the run again: `cosilo resume {mark.run}`."
                    raise CosiloError(f"{error} {again}") from None
                time.sleep(_PAUSE_SECONDS)

    def _follow(self, mark: Bookmark, show: Callable[[Event], None]) -> Result:
        try:
            show(Started(run_id=mark.run))
            while True:
                news = self._news(mark, show)
                for line in news.events:
                    with suppress(ValidationError):  # cut short by a crash, or a later release's
                        if not isinstance(event := EVENT.validate_json(line), Started):
                            show(event)
                if news.ended:
                    break
                mark = Bookmark(run=mark.run, offset=news.offset)
        except KeyboardInterrupt:
            try:
                self.cancel(mark.run)
                show(Note(text=f"Stopped. To carry on, run `cosilo resume {mark.run}`."))
            except CosiloError as error:
                show(Note(text=f"The run was not stopped. {error}"))
            raise
        if mark.offset or news.events:  # it had not ended before we asked
            title = f"a run of {news.study} has ended: {news.ended}"
            if fault := notices.notify(title, f"See `cosilo status` for run {mark.run}."):
                show(Note(text=fault))
        if news.summary is None:
            raise CosiloError(news.reason)
        return Result.from_summary(json.loads(news.summary))


def _lookup(name: str) -> Lookup:
    try:
        return Lookup(name=name)
    except ValidationError:
        raise CosiloError("That is too long to be the name of a run or a model.") from None
