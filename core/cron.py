"""Cron rules that mean the same to Prefect, which runs them, and to the silos that count runs."""

import re
from datetime import datetime

_EXAMPLE = 'write five fields, such as "0 2 * * 1"'


def check_cron(rule: str, stored: bool) -> None:
    """A `stored` rule may have been approved before its form was refused, and need only parse."""
    from cronsim import CronSim, CronSimError  # a served model loads this file, and lacks cronsim

    try:
        CronSim(rule, datetime.now())
    except CronSimError as error:
        raise ValueError(f"cron: {error}; {_EXAMPLE}") from None
    if not stored and (fault := _ambiguity(rule.upper().split())):
        raise ValueError(f"cron: {fault}")


def _ambiguity(fields: list[str]) -> str | None:
    if len(fields) != 5:
        return f"schedulers differ on which field holds the seconds; {_EXAMPLE}"
    day, weekday = fields[2], fields[4]
    if "W" in day or "L" in weekday:
        return 'Prefect has no last weekday; write "5#4" for the fourth Friday, or the day "L"'
    if re.search(r"(^|,)\w+/", weekday):
        return 'give a step of weekdays its range, as in "1-5/2"'
    if "#" in weekday and (day != "*" or re.search("[,/-]", weekday)):
        return 'a weekday such as "5#2" stands alone, with "*" as the day of the month'
    if "*" not in (day, weekday) and "*" in day + weekday:
        return (
            'schedulers differ on whether both day fields must match. Make one of them "*"; '
            'the first Sunday of a month is "0 2 * * 0#1"'
        )
    return None
