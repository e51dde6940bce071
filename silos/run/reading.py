"""A silo's rows for a run, if its table is fit for one."""

import hashlib
from dataclasses import replace

import numpy as np

from ...core.errors import DataError
from ...learning.cells.columns import UNIT
from ...learning.cells.faults import OnFault, ignore, refuse
from ...learning.method import Rows
from ...learning.plan import Plan
from ..config import SiloConfig
from ..records import keys, sizes
from ..tables.hashes import row_hashes, text_word
from ..tables.holdout import Basis
from ..tables.rows import load_rows
from . import models


def read_rows(
    config: SiloConfig,
    plan: Plan,
    tell: OnFault = ignore,
    remembered: Basis | None = None,
    only_checks: bool = False,
) -> dict[str, Rows]:
    key, pasts = keys.row_key(config), models.pasts(config, plan)
    rows = load_rows(config, plan.study, plan.methods, key, pasts, remembered, tell, only_checks)
    if (size := rows[plan.names[0]].in_table) < config.policy.min_rows:
        fault = DataError(
            f"Its table has fewer than {config.policy.min_rows} rows (min_rows). "
            "Leave it out of the study's silos, or its operator can lower [policy] min_rows."
        )
        (tell if plan.study.privacy else refuse)(fault, "The noise protects its rows instead.")
    sizes.check(config, plan.study, size)
    for name, method in plan.methods.items():
        rows[name] = replace(rows[name], fold_key=text_word("folds", key))
        if method.leverage_tested:  # in batches of a known order, each row has its own weight
            rows[name] = replace(rows[name], secret=(text_word("batches", key),))
    return rows


def rows_digest(rows: Rows, key: bytes) -> str:
    whole = hashlib.sha256()
    for frame in (rows.train, rows.test):
        whole.update(b"%d " % frame.height)
        whole.update(row_hashes(frame, key).data)
        whole.update(np.ascontiguousarray(frame[UNIT]).data)
    return whole.hexdigest()
