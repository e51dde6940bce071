"""How many threads linear algebra takes."""

import os


def blas_threads() -> dict[str, str]:
    """The variable that gives OpenBLAS half the cores, unless its user has chosen.

    Its threads wait for each other by spinning. With one on every core, any other work on the
    machine makes a small matrix take a hundred times as long.
    """
    if {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys():
        return {}
    return {"OPENBLAS_NUM_THREADS": str(max((os.cpu_count() or 1) // 2, 1))}
