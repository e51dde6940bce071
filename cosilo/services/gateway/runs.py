"""Analysts' runs. Each is a child of the gateway, and so goes on while a laptop sleeps."""

import logging
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from ...analyst.messages import Bookmark, News, Submission
from ...core.errors import CosiloError
from ...flows.hub.enrolment import Enrolment
from ...flows.run.order import Resume
from ...flows.state.events import Event, Started
from ...flows.state.home import Home
from ...flows.state.runs import Run, all_runs, find_run
from ...learning.method.study import Study
from ..cancelling import cancel, is_under_way
from ..launch import launch
from ..scheduler import MAX_RESUMES
from .vetting import check_owner, vet

MAX_RUNS = 3  # under way, of one analyst
_CLOSING_SECONDS = 30  # in which a run that has stopped is closed in Prefect and MLflow
_MOST_NEWS = 1 << 20  # bytes of events in one answer


class Abandoned(Exception):
    """The analyst hung up, or was revoked, before the run began."""


class AnalystRuns:
    def __init__(self, home: Home, packages: Collection[str]) -> None:
        self._home, self._packages = home, packages
        self._starting: dict[str, str] = {}  # analysts by study, until the run has a record
        self._admitting = threading.Lock()

    def vet(self, text: str, analyst: str) -> Study:
        return vet(self._home, text, analyst, self._packages)

    def _own(self, run: Run, analyst: str) -> Run:
        if run.analyst != analyst:
            raise CosiloError(f"Run {run.id} is {run.analyst or 'the coordinator'}'s, not yours.")
        return run

    def _end_of(self, id: str) -> Bookmark:
        file = self._home.runs / id / "events.jsonl"
        return Bookmark(run=id, offset=file.stat().st_size if file.exists() else 0)

    def _goes_on(self, run: Run) -> bool:
        """Whether a run will go on unasked. `cosilo up` resumes one whose process has died."""
        will_resume = run.status == "interrupted" and run.resumable and run.resumes < MAX_RESUMES
        return run.status == "running" or will_resume

    def _settled(self, run: Run) -> Run:
        """One that has stopped and is still locked is being closed, or else taken up again."""
        give_up = time.monotonic() + _CLOSING_SECONDS
        while run.status != "running" and self._home.is_locked(run.lock_name):
            if time.monotonic() > give_up:
                break
            time.sleep(0.05)
            run = find_run(self._home, run.id)
        return run

    def _admit(self, study: Study, analyst: str, resume: Resume | None) -> None:
        with self._admitting:
            starting = self._starting.copy().items()
            others = [name for name, who in starting if who != analyst]
            check_owner(self._home, study.name, analyst, others)
            own = [run for run in all_runs(self._home) if run.analyst == analyst]
            resumed = resume.run if resume else None
            busy = {run.name for run in own if is_under_way(run) and run.id != resumed}
            busy |= {name for name, who in starting if who == analyst}
            if study.name in busy or self._home.is_locked(f"study-{study.name}"):
                raise CosiloError(
                    f"A run of {study.name} is under way. Follow it with `cosilo resume "
                    f"{study.name}`, or stop it with `cosilo cancel {study.name}`."
                )
            if len(busy) >= MAX_RUNS:
                raise CosiloError(
                    f"An analyst has at most {MAX_RUNS} runs under way. Wait for one of "
                    f"{', '.join(sorted(busy))}, or stop it with `cosilo cancel`."
                )
            self._starting[study.name] = analyst

    def start(
        self, asked: Submission, analyst: str, begun: Future[Bookmark], resume: Resume | None = None
    ) -> None:
        """`begun` is told when the run has a record. If it has been cancelled, so is the run."""
        self._admit(study := self.vet(asked.study, analyst), analyst, resume)
        mark, is_starting = self._end_of(resume.run) if resume else None, True

        def has_started() -> None:
            nonlocal is_starting
            if is_starting:
                is_starting = False
                del self._starting[study.name]

        def hear(event: Event) -> None:
            if isinstance(event, Started):
                has_started()
                member = Enrolment(self._home.hub, "analyst").member(analyst)
                with suppress(InvalidStateError):
                    if member and not member.revoked:
                        return begun.set_result(mark or Bookmark(run=event.run_id))
                raise Abandoned

        def run() -> None:
            reason = "The run did not begin. Try again, or tell the coordinator."
            try:
                launch(
                    self._home,
                    lambda: study,
                    None,
                    hear,
                    resume=resume,
                    registers=asked.registers,
                    analyst=analyst,
                )
            except CosiloError as error:
                reason = str(error)
            except Abandoned:
                pass
            except Exception:
                logging.exception("A run of %s failed", study.name)
            has_started()
            with suppress(InvalidStateError):  # one that began tells of its end in its record
                begun.set_exception(CosiloError(reason))

        threading.Thread(target=run, daemon=True).start()

    def resume(self, reference: str, asked: float, analyst: str, begun: Future[Bookmark]) -> None:
        """Anyone may follow a run or read its result. Only its own analyst carries it on."""
        run = self._settled(find_run(self._home, reference))
        if run.status == "finished":
            begun.set_result(Bookmark(run=run.id))
        elif self._goes_on(run):
            begun.set_result(self._end_of(run.id))
        else:
            submission = Submission(study=self._own(run, analyst).study)
            self.start(submission, analyst, begun, Resume(run=run.id, asked=asked))

    def cancel(self, reference: str, analyst: str) -> Bookmark:
        run = self._own(find_run(self._home, reference), analyst)
        return Bookmark(run=cancel(self._home, run.id))

    def news(self, mark: Bookmark) -> News:
        """Its record is read before its events, so that none is missed at its end."""
        run = find_run(self._home, mark.run)
        has_ended = not (self._goes_on(run) or self._home.is_locked(run.lock_name))
        news = News(study=run.name, offset=min(mark.offset, self._end_of(run.id).offset))
        file, content = run.folder(self._home) / "events.jsonl", b""
        with suppress(FileNotFoundError), file.open("rb") as events:
            events.seek(news.offset)
            content = events.read(_MOST_NEWS) + events.readline()
            has_ended &= not events.read(1)
        if not (has_ended or content.endswith((b"}", b"\n"))):  # the last is being written
            content = content.rpartition(b"\n")[0]
        news.events = [line.decode(errors="replace") for line in content.splitlines() if line]
        news.offset += len(content)
        if has_ended:
            news.ended, news.reason = run.status, run.reason
            if run.status == "finished":
                news.summary = self._home.result(run.id).read_text()
        return news
