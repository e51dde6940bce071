"""How the threads of linear algebra share a machine."""

import os


def thread_settings() -> dict[str, str]:
    """The variables for OpenBLAS and OpenMP, but for those that their user has chosen.

    Both wait for their other threads by spinning. With one on every core, any other work on the
    machine then makes a small matrix take a hundred times as long. So OpenBLAS gets half the cores,
    and OpenMP, on which PyTorch runs, spins only briefly before it sleeps.
    """
    settings = {}
    if not {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys():
        settings["OPENBLAS_NUM_THREADS"] = str(max((os.cpu_count() or 1) // 2, 1))
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        settings["GOMP_SPINCOUNT"] = "2000"
    return settings
