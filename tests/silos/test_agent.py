"""A coordinator that cheats meets a refusal or a useless total."""

import errno
import io
import itertools
import json
import os
import tomllib

import numpy as np
import pytest
from sites import patients, study_text, write_silo

from cosilo.core.arrays import pack
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import Driver
from cosilo.learning.method import Agreement, Total
from cosilo.learning.method.study import Study
from cosilo.learning.model import Model
from cosilo.learning.plan import Plan, pack_models
from cosilo.privacy import fixed_point
from cosilo.privacy.identity import Identity, fingerprint
from cosilo.privacy.ring import Words
from cosilo.privacy.session import Session
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent
from cosilo.silos.approval.approvals import Approvals, study_of
from cosilo.silos.config import SiloConfig
from cosilo.silos.records import keys
from cosilo.silos.records.audit import AuditLog
from cosilo.silos.records.journal import RunRecord
from cosilo.silos.records.ledger import Ledger

FEDAVG = 'strategy = "fedavg"\nrounds = 3\n'
FLAGS = {"parts": np.array([0])}  # what the first sum shows
PRIVATE = "[privacy]\nepsilon = 1.0\ndelta = 1e-6\nbounds = { age = [0, 110], dose = [0, 20] }"


class Coordinator:
    """Speaks to agents directly, and says whatever a test wants."""

    def __init__(self, folder, count=3, extra="", study=None):
        self.names = [f"s{i}" for i in range(count)]
        self.files = {
            name: write_silo(folder, name, patients(i), extra) for i, name in enumerate(self.names)
        }
        self.restart()
        self.members = {n: keys.identity(a.config).public for n, a in self.agents.items()}
        self.proposal = self.proposal_of(study or study_text("s", FEDAVG))
        self.serials, self.run = itertools.count(), "run1"

    def restart(self):
        self.agents = {n: Agent(SiloConfig.load(f), lambda _: None) for n, f in self.files.items()}

    def proposal_of(self, text, **more_members):
        study = Study.model_validate(tomllib.loads(text))
        return m.Proposal(study=study.model_dump_json(), members=self.members | more_members)

    def ask(self, name, request, payload=b""):
        return self.agents[name].answer(request, payload)[0]

    def approve(self, **terms):
        for name, agent in self.agents.items():
            assert isinstance(self.ask(name, m.Propose(proposal=self.proposal)), m.Verdict)
            approvals = Approvals(agent.config)
            approvals.approve(approvals.all()[-1], **terms)
        return self

    def offer(self, name, **changes):
        given = {"run": self.run, "session": "x", "proposal": self.proposal}
        request = m.Open(**given | {"min_silos": 3, "min_cell": 5} | changes)
        return self.ask(name, request, pack_models({}))

    def roster(self):
        return {name: self.offer(name).key for name in self.names}

    def join(self, name, roster):
        return self.ask(name, m.Join(run=self.run, session="x", roster=roster))

    def open(self):
        roster = self.roster()
        assert all(isinstance(self.join(name, roster), m.Done) for name in self.names)
        return self

    def sum(self, phase=0, step=0, invited=None, exponents=None, **place):
        position = m.Position(**{"analysis": 0, "phase": phase, "step": step} | place)
        return m.Attempt(
            serial=next(self.serials),
            position=position,
            invited=invited or self.names,
            exponents=exponents,
        )

    def contribute(self, name, sum, state=None, **more):
        given = {"run": self.run, "session": "x", "attempt": sum, "kept": None} | more
        payload = b"" if "keys" in more else pack(FLAGS if state is None else state)
        return self.agents[name].answer(m.Contribute(**given), payload)

    def total(self, sum, states=None):
        uploads = [self.contribute(n, sum, (states or {}).get(n))[1] for n in self.names]
        total = Words(uploads[0].layout)
        total.add([io.BytesIO(b"".join(words.buffers())).readinto for words in uploads])
        return fixed_point.decode(total, [])

    def clear(self, until=None):
        """The clearance, honestly, up to one of its sums. Gives its driver."""
        plan = Plan(study_of(self.proposal), Agreement(len(self.names), len(self.names)))
        plan.clearing.clearance.run_id = self.run
        plan.clearing.clearance.recall = lambda: {name: [] for name in self.names}
        driver = Driver(plan.clearing)
        while driver.fit is None and driver.phase != until:
            sum = self.sum(driver.phase, driver.step, restart=driver.restart)
            total = self.total(sum, dict.fromkeys(self.names, driver.state))
            driver.advance(Total(total, len(self.names)))
        return driver

    def upload_with_shares(self):
        sum = self.sum()
        deal = m.Deal(run=self.run, session="x", attempt=sum)
        dealt = {name: self.ask(name, deal, pack(FLAGS)) for name in self.names}
        for name in self.names:
            packets = {peer: d.packets[name] for peer, d in dealt.items() if peer != name}
            found = {peer: d.key for peer, d in dealt.items()}
            assert self.contribute(name, sum, keys=found, packets=packets)[1] is not None

    def confirm(self, name, survivors):
        return self.ask(name, m.Confirm(run=self.run, session="x", survivors=survivors))

    def reveal(self, name, signatures):
        return self.ask(name, m.Reveal(run=self.run, session="x", signatures=signatures))


def refused(answer, words):
    answer = answer[0] if isinstance(answer, tuple) else answer
    return isinstance(answer, m.Refused) and words in answer.reason


@pytest.fixture
def coordinator(tmp_path):
    return Coordinator(tmp_path).approve()


@pytest.fixture
def seven(tmp_path):
    return Coordinator(tmp_path, 7, study=study_text("s", FEDAVG + "quorum = 5")).approve().open()


def test_an_honest_sum_is_answered(coordinator):
    assert coordinator.open().total(coordinator.sum())["0.without_test"] == 3


def test_nothing_runs_without_approval(tmp_path):
    coordinator = Coordinator(tmp_path)
    assert not coordinator.ask("s0", m.Propose(proposal=coordinator.proposal)).approved
    assert refused(coordinator.offer("s0"), "waiting")


def test_approval_binds_the_whole_study(coordinator):
    longer = coordinator.proposal_of(study_text("s", 'strategy = "fedavg"\nrounds = 4'))
    assert refused(coordinator.offer("s0", proposal=longer), "waiting")


def test_approval_expires(tmp_path):
    assert refused(Coordinator(tmp_path).approve(days=0).offer("s0"), "expired")


def test_withdrawal_stops_a_run_at_its_next_step(coordinator):
    coordinator.open().total(coordinator.sum())
    approvals = Approvals(coordinator.agents["s0"].config)
    approvals.reject(approvals.all()[-1])
    assert refused(coordinator.contribute("s0", coordinator.sum(phase=1)), "withdrawn")


def test_no_more_runs_than_were_approved(tmp_path):
    coordinator = Coordinator(tmp_path).approve(runs=1)
    coordinator.open().total(coordinator.sum())
    coordinator.run = "run2"
    assert refused(coordinator.offer("s0"), "used up")


def test_a_swapped_key_is_refused(coordinator):
    roster = coordinator.roster()
    forged = Session("s1", Identity(os.urandom(32)), coordinator.members, "anything").offer
    assert refused(coordinator.join("s0", roster | {"s1": forged}), "signature")
    swapped = roster["s1"]._replace(key=forged.key)
    assert refused(coordinator.join("s0", roster | {"s1": swapped}), "signature")


def test_an_added_member_is_refused(coordinator):
    identity = Identity(os.urandom(32))
    larger = coordinator.proposal_of(study_text("s", FEDAVG), made_up=identity.public)
    assert refused(coordinator.offer("s0", proposal=larger), "waiting")
    extra = {"made_up": Session("made_up", identity, {}, "anything").offer}
    assert refused(coordinator.join("s0", coordinator.roster() | extra), "not an approved member")


def test_a_sum_over_fewer_silos_is_refused(coordinator):
    sum = coordinator.open().sum(invited=["s0", "s1"])
    assert refused(coordinator.contribute("s0", sum), "other silos")
    assert refused(coordinator.contribute("s0", coordinator.sum(invited=["s0"] * 3)), "distinct")


def test_limits_below_the_policy_are_refused(coordinator):
    assert refused(coordinator.offer("s0", min_cell=1), "below this silo's policy")


def test_showing_two_silos_different_models_gives_a_useless_total(coordinator):
    with pytest.raises(fixed_point.UselessTotal):
        coordinator.open().total(coordinator.sum(), {"s0": FLAGS | {"0.weights": np.ones(1)}})


def test_showing_one_silo_two_models_is_refused_even_after_a_restart(coordinator):
    coordinator.open().total(coordinator.sum())
    coordinator.restart()
    other = {"weights": np.ones(1)}
    assert refused(coordinator.open().contribute("s0", coordinator.sum(), other), "two different")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_log_that_is_cut_before_a_runs_first_sum_hides_none_of_its_sums(coordinator, restarts):
    log = AuditLog(coordinator.agents["s0"].config.home)
    log.append("long ago", text="x" * 10_000)
    coordinator.open()
    os.truncate(log.file, 100)
    if restarts:
        coordinator.restart()
    coordinator.open().total(coordinator.sum())
    coordinator.restart()
    other = {"weights": np.ones(1)}
    assert refused(coordinator.open().contribute("s0", coordinator.sum(), other), "two different")


def test_no_sum_leaves_before_the_record_says_that_one_may_have(coordinator, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = coordinator.open().agents["s0"].config.home / "runs/run1/run.json"
    with monkeypatch.context() as patch:
        patch.setattr(RunRecord, "write", full)
        assert refused(coordinator.contribute("s0", coordinator.sum()), "full")
    coordinator.open().total(coordinator.sum())
    assert json.loads(file.read_text())["charged"]


def test_a_cut_of_both_the_log_and_its_head_ends_the_run(coordinator):
    coordinator.open().total(coordinator.sum())
    for file in coordinator.agents["s0"].config.home.glob("audit.[jh]*"):
        os.truncate(file, file.stat().st_size - 20)
    coordinator.restart()
    assert refused(coordinator.offer("s0"), "was cut during this run")


def test_a_replayed_round_is_refused_even_after_a_restart(coordinator):
    coordinator.open().clear()
    coordinator.total(first := coordinator.sum(analysis=1))
    assert refused(coordinator.contribute("s0", first), "already used")
    second = coordinator.sum(1, analysis=1)
    assert refused(coordinator.contribute("s0", second), "misstated")
    assert coordinator.contribute("s0", second, kept=first.position)[1]
    coordinator.restart()
    assert refused(
        coordinator.open().contribute("s0", coordinator.sum(analysis=1)), "earlier round"
    )


def test_more_rounds_or_sums_than_were_approved_are_refused(coordinator):
    sums = coordinator.open().agents["s0"]._runs["run1"].plan.procedures[1].sums
    fit = next(i for i, sum in enumerate(sums) if sum.per_round)
    for place in ({"phase": fit, "step": 3}, {"restart": 1}):
        assert refused(
            coordinator.contribute("s0", coordinator.sum(analysis=1, **place)), "more rounds"
        )
    beyond = coordinator.sum(len(sums), analysis=1)
    assert refused(coordinator.contribute("s0", beyond), "does not have")


def test_no_disclosure_check_can_be_skipped(coordinator):
    coordinator.open()
    assert refused(coordinator.contribute("s0", coordinator.sum(analysis=1)), "skipped the")
    assert refused(coordinator.contribute("s0", coordinator.sum(phase=1)), "skipped one")
    last = len(coordinator.clear(until=3).sums) - 1
    assert refused(coordinator.contribute("s0", coordinator.sum(phase=last)), "skipped one")
    assert refused(coordinator.contribute("s0", coordinator.sum(analysis=1)), "skipped the")


def test_a_silo_that_has_found_a_patient_does_not_go_on_without_a_new_pass(tmp_path):
    coordinator = Coordinator(tmp_path).approve()
    frame = patients(0)
    frame[0, "dose"] = 1e6
    frame.write_csv(tmp_path / "s0.csv")
    driver = coordinator.open().clear(until=5)
    verdict = coordinator.total(coordinator.sum(5), dict.fromkeys(coordinator.names, driver.state))
    assert verdict["leaving"] == 1
    commit = coordinator.sum(len(driver.sums) - 1)
    assert refused(coordinator.contribute("s0", commit, driver.state), "singled out")


def test_an_earlier_release_cannot_be_kept_from_the_test(coordinator):
    coordinator.open().clear()
    coordinator.run = "run2"
    driver = coordinator.open().clear(until=2)
    assert refused(
        coordinator.contribute("s0", coordinator.sum(2), driver.state), "earlier release"
    )


def test_one_update_is_not_given_at_many_scales(tmp_path):
    text = 'name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "swings:Swings"'
    coordinator = Coordinator(tmp_path, extra='[policy]\npackages = ["swings"]', study=text)
    coordinator.approve(accept_risk=True).open().clear()
    sums = (coordinator.sum(analysis=1, exponents=[scale]) for scale in range(4))
    *given, last = (coordinator.contribute("s0", sum) for sum in sums)
    assert all(words for _, words in given) and refused(last, "too many scales")


def test_a_changed_table_cannot_be_resumed(coordinator, tmp_path):
    coordinator.open()
    patients(99).write_csv(tmp_path / "s0.csv")
    coordinator.restart()
    assert refused(coordinator.offer("s0"), "table has changed")


def test_a_silo_signs_one_survivor_list(seven):
    seven.upload_with_shares()
    assert isinstance(seven.confirm("s0", seven.names), m.Confirmed)
    assert refused(seven.confirm("s0", seven.names[:-1]), "twice")


def test_two_survivor_lists_unmask_nothing(seven):
    seven.upload_with_shares()
    lists = {name: seven.names if name < "s3" else seven.names[1:] for name in seven.names}
    signed = {name: seven.confirm(name, lists[name]).signature for name in seven.names}
    assert refused(seven.reveal("s0", signed), "signature")
    assert refused(seven.reveal("s6", {n: signed[n] for n in seven.names[3:]}), "at least 5")


@pytest.mark.parametrize("is_honest", [True, False])
def test_shares_that_were_dealt_ahead_serve_one_sum_of_one_state(seven, is_honest):
    seven.upload_with_shares()
    signed = {name: seven.confirm(name, seven.names).signature for name in seven.names}
    sum = seven.sum(restart=1)
    reveal = m.Reveal(run=seven.run, session="x", signatures=signed, next_serial=sum.serial)
    dealt = {name: seven.ask(name, reveal).dealt for name in seven.names}

    def upload(name, about=None):
        packets = {peer: d.packets[name] for peer, d in dealt.items() if peer != name}
        given = {"keys": {peer: d.key for peer, d in dealt.items()}, "packets": packets}
        request = m.Contribute(run=seven.run, session="x", attempt=sum, kept=None, **given)
        return seven.ask(name, request, pack(FLAGS, about))

    shown = {} if is_honest else {"s0": "another state"}
    uploads = {name: upload(name, shown.get(name)) for name in seven.names}
    assert (uploads["s0"].context == uploads["s1"].context) == is_honest
    assert refused(upload("s6"), "before the shares were dealt")
    signed = {name: seven.confirm(name, seven.names).signature for name in seven.names}
    assert isinstance(seven.reveal("s1", signed), m.Revealed) == is_honest


def test_a_model_is_asked_for_again_if_a_damaged_file_keeps_it_out(coordinator):
    coordinator.open().total(coordinator.sum())
    (coordinator.agents["s0"].config.home / "runs" / "run1" / "run.json").write_text("{")
    answer = coordinator.ask("s0", m.Deliver(run="run1", analysis=0, kept=None))
    assert refused(answer, "run.json is damaged") and m.is_put_off(answer)


def test_a_short_survivor_list_is_refused(seven):
    seven.upload_with_shares()
    assert refused(seven.confirm("s0", seven.names[:4]), "at least 5")


def test_an_unmasked_sum_is_not_repeated_with_other_silos(seven):
    answers = []
    for survivors in (seven.names, seven.names[:-1]):
        seven.upload_with_shares()
        signed = {name: seven.confirm(name, survivors).signature for name in survivors}
        answers.append(seven.reveal("s0", signed))
        seven.restart()
        seven.open()
    assert isinstance(answers[0], m.Revealed)
    assert refused(answers[1], "with other silos")


def test_a_quorum_of_two_thirds_or_less_is_refused(tmp_path):
    coordinator = Coordinator(tmp_path, 6, study=study_text("s", FEDAVG + "quorum = 4"))
    assert refused(coordinator.ask("s0", m.Propose(proposal=coordinator.proposal)), "two thirds")


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ('columns = ["age", "dose", "died"]', "column 'health'"),
        ('kinds = ["describe"]', "kind 'logistic'"),
        ("min_silos = 4", "at least 4"),
    ],
)
def test_policy_refuses_before_anyone_is_asked(tmp_path, policy, words):
    coordinator = Coordinator(tmp_path, extra=f"[policy]\n{policy}")
    assert refused(coordinator.ask("s0", m.Propose(proposal=coordinator.proposal)), words)


def test_a_package_is_not_imported_unless_the_policy_allows_it(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    study = 'name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "stranger:X"'
    coordinator = Coordinator(tmp_path, study=study)
    assert refused(coordinator.ask("s0", m.Propose(proposal=coordinator.proposal)), "package")
    assert not (tmp_path / "imported").exists()


def test_approval_in_advance_holds_among_pinned_members_alone(tmp_path):
    coordinator = Coordinator(tmp_path)
    pins = "\n".join(f'{n} = "{fingerprint(key)}"' for n, key in coordinator.members.items())
    write_silo(tmp_path, "s0", patients(0), f"[policy.auto_approve.members]\n{pins}")
    assert coordinator.ask("s0", m.Propose(proposal=coordinator.proposal)).approved
    swapped = coordinator.proposal_of(study_text("s"), s1=Identity(os.urandom(32)).public)
    assert not coordinator.ask("s0", m.Propose(proposal=swapped)).approved


def test_the_budget_is_charged_before_anything_leaves_and_again_for_a_repeat(tmp_path):
    budget = "budget = { epsilon = 1.2, delta = 1e-5 }"
    coordinator = Coordinator(tmp_path, extra=budget, study=study_text("s", more=PRIVATE)).approve()
    ledger = Ledger(coordinator.agents["s0"].config, "patients")
    coordinator.open()
    coordinator.run = "run2"  # opened before the first has paid
    coordinator.open()
    assert coordinator.contribute("s0", coordinator.sum())[0].repeats == 0
    once = ledger.statement().spent
    assert once > 0.8
    assert coordinator.contribute("s0", coordinator.sum())[0].repeats == 1
    assert ledger.statement().spent > once
    coordinator.run = "run1"
    assert refused(coordinator.contribute("s0", coordinator.sum()), "budget")
    coordinator.restart()
    for text in (study_text("renamed", more=PRIVATE), study_text("plain")):
        proposal = coordinator.proposal_of(text)
        assert refused(coordinator.ask("s0", m.Propose(proposal=proposal)), "budget")


def test_a_fault_in_a_table_names_the_column_and_keeps_the_cell(coordinator, tmp_path):
    table = tmp_path / "s0.csv"
    table.write_text(table.read_text() + "SECRET-7,1,good,0,1\n")
    answer = coordinator.offer("s0")
    assert refused(answer, "'age'") and "SECRET" not in answer.reason
    assert "SECRET-7" in (coordinator.agents["s0"].config.home / "faults.log").read_text()


@pytest.mark.parametrize("tamper", ["edit", "remove", "cut", "cut and go on"])
def test_the_audit_log_shows_tampering(coordinator, tamper):
    coordinator.open().total(coordinator.sum())
    log = AuditLog(coordinator.agents["s0"].config.home)
    events = [entry["event"] for entry in log.verified()]
    assert events == ["proposed", "approved", "began a run", "agreed keys", "sent masked words"]
    lines = log.file.read_text().splitlines(keepends=True)
    if tamper == "edit":
        lines[1] = json.dumps(json.loads(lines[1]) | {"days": 1}) + "\n"
    else:
        del lines[2 if tamper == "remove" else -1]
    log.file.write_text("".join(lines))
    if tamper == "cut and go on":
        log.append("approved")
    with pytest.raises(CosiloError, match="audit log"):
        list(log.verified())


def test_the_audit_log_survives_a_crash_in_mid_line(tmp_path):
    log = AuditLog(tmp_path)
    log.append("one")
    with log.file.open("a") as file:
        file.write('{"format": 1, "ti')
    log.append("two")
    assert [entry["event"] for entry in log.verified()] == ["one", "two"]


def test_a_silos_secrets_are_for_its_owner_alone(coordinator):
    coordinator.open().total(coordinator.sum())
    home = coordinator.agents["s0"].config.home
    assert all(path.stat().st_mode & 0o077 == 0 for path in [home, *home.rglob("*.json*")])


def test_a_proposal_that_replaces_the_one_that_was_read_is_a_surprise(tmp_path):
    coordinator = Coordinator(tmp_path)
    approvals = Approvals(coordinator.agents["s0"].config)
    coordinator.ask("s0", m.Propose(proposal=coordinator.proposal))
    (read,) = approvals.all()
    assert not approvals.is_a_surprise(read)
    approvals.mark_seen(read)
    forged = Identity(os.urandom(32)).public
    for name in (read.id, "s"):
        coordinator.ask(
            "s0", m.Propose(proposal=coordinator.proposal_of(study_text(name), s1=forged))
        )
    assert approvals.find(read.id) == [read]
    assert approvals.is_a_surprise(approvals.find("s")[-1])


def test_a_champion_of_another_outcome_is_refused(coordinator):
    text = study_text("s", model='kind = "linear"').replace('"died"', '"noise"')
    (analysis,) = Study.model_validate(tomllib.loads(text)).parts().values()
    request = m.Open(run="r", session="x", proposal=coordinator.proposal, min_silos=3, min_cell=5)
    answer = coordinator.ask("s0", request, pack_models({"s": Model(analysis, {})}))
    assert refused(answer, "no model of this study's outcome")


def test_a_lost_ledger_is_made_whole_from_the_audit_log(tmp_path):
    coordinator = Coordinator(tmp_path, study=study_text("s", more=PRIVATE)).approve().open()
    coordinator.contribute("s0", coordinator.sum())
    ledger = Ledger(coordinator.agents["s0"].config, "patients")
    before = ledger.statement()
    ledger.file.unlink()
    assert before.spent > 0.8 and ledger.statement() == before
