from dataclasses import replace

import pytest
from federation import method_of, recorded, rows_of
from sites import patients

STUDY = 'features.age = "number"\nwhere.dose.max = 4\n[model]\nkind = "logistic"\ntarget = "died"'


@pytest.mark.parametrize(
    ("removed", "sent", "shown"), [((137, 0, 0), 0, "suppressed"), ((137, 2, 1), 140, 140)]
)
def test_a_count_of_few_silos_is_never_sent(removed, sent, shown):
    method = method_of(STUDY)
    silos = rows_of(method, [patients(seed) for seed in range(3)])
    silos = [replace(rows, filtered={"dose": n}) for rows, n in zip(silos, removed, strict=True)]
    result, made = recorded(method, silos)
    assert made[1].total["flow"][1] == sent
    assert result.outcome.tables["flow"][1]["rows"] == shown
