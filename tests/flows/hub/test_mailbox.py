"""How long the hub waits for a silo."""

import asyncio
import time

import pytest

from cosilo.flows.hub import mailbox
from cosilo.silos import messages as m


@pytest.mark.parametrize(("frozen", "expected"), [(0, m.Absent()), (1.2, m.Done())])
def test_the_time_in_which_the_hub_is_frozen_is_not_held_against_a_silo(
    monkeypatch, frozen, expected
):
    monkeypatch.setattr(mailbox, "_GRACE_SECONDS", 1.0)

    async def answered():
        box = mailbox.Mailbox()
        sending = asyncio.create_task(box.send("id", mailbox.Letter(b""), 0.2, patient=True))
        await asyncio.sleep(0)
        time.sleep(frozen)
        await asyncio.wait([sending], timeout=0.05 if frozen else 30)
        box.settle("id", m.Done())
        return await sending

    assert asyncio.run(answered()) == expected
