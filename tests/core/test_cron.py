import itertools
from datetime import UTC, datetime

import pytest
from cronsim import CronSim

from cosilo.core.cron import check_cron

DAYS = ["*", "1-7", "*/2", "L", "LW", "15", "2/10", "L,1", "*/1", "1,*/5"]
WEEKDAYS = ["*", "*/7", "5L", "5#2", "1-5", "0", "7", "0-7", "mon", "5-7", "1/2", "1#1,3", "1-5/2"]


@pytest.mark.parametrize("rule", ["0 0 2 * * *", "0 2 1-7 * */7", "0 2 * * 5L"])
def test_a_rule_that_prefect_reads_otherwise_is_refused_unless_it_is_already_stored(rule):
    with pytest.raises(ValueError, match=r"cron: .*\""):
        check_cron(rule, stored=False)
    check_cron(rule, stored=True)


@pytest.mark.slow
def test_every_rule_that_is_accepted_has_the_same_times_in_prefect():
    import asyncio

    from prefect.server.schemas.schedules import CronSchedule

    start, accepted = datetime(2030, 1, 2, 0, 0, 30, tzinfo=UTC), 0
    for day, weekday in itertools.product(DAYS, WEEKDAYS):
        try:
            check_cron(rule := f"10/20 2 {day} jan-jun {weekday}", stored=False)
        except ValueError:
            continue
        theirs = asyncio.run(CronSchedule(cron=rule, timezone="UTC").get_dates(30, start))
        assert theirs == list(itertools.islice(CronSim(rule, start), 30)), rule
        accepted += 1
    assert accepted > 40
