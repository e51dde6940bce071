"""kill -9 and cut links, at seeded steps of a run, which `cosilo up` mends by itself."""

import random
import time

from deployment import child_of, wait_for
from sites import study_text

from cosilo.learning.model import Model

KINDS = ("silo", "hub", "link", "flow", "up")
# float32 weights, shuffled batches, and control variates that each silo must keep exactly.
TRAINING = (
    f'strategy = "scaffold"\nrounds = {30 * len(KINDS)}\nbatch_size = 64\nlearning_rate = 0.02'
)
MODEL = 'kind = "mlp"\ntask = "binary"'


def arrays_of(federation, run):
    wait_for(lambda: len([*federation.folder.glob(f"*/.cosilo/*/models/faults/{run}*")]) == 3)
    files = [
        next(federation.folder.glob(f"{n}/.cosilo/{n}/models/faults/{run}*"))
        for n in federation.NAMES
    ]
    return [
        {k: a.tobytes() for k, a in Model.from_bytes(f.read_bytes()).arrays.items()} for f in files
    ]


def strike(federation, kind, run, rng):
    """Let a few sums pass, then strike somewhere within the next."""
    audit = federation.folder / "north/.cosilo/north/audit.jsonl"
    for _ in range(rng.randint(6, 12)):
        size = audit.stat().st_size
        wait_for(lambda: audit.stat().st_size > size, pause=0.001)  # noqa: B023
    time.sleep(rng.uniform(0, 0.03))
    assert federation.runs("faults")[-1]["status"] == "running"
    if kind == "silo":
        federation.silos[name := rng.choice(federation.NAMES)].kill()
        federation.serve(name)
    elif kind == "link":
        federation.proxy.cut()
    elif kind == "hub":
        child_of(federation.up, "cosilo.flows.hub.server").kill()
    elif kind == "flow":
        job, worker = "cosilo.flows.job", "cosilo.services.worker"
        forked = child_of(child_of(federation.up, worker) or federation.up, worker)
        (child_of(run, job) or child_of(federation.up, job) or forked).kill()
    else:
        for process in (federation.up, run):
            process.kill()
            process.wait()
        federation.start_up()
        federation.wait_until_up()


def test_the_model_is_the_same_bit_for_bit_whatever_is_killed(federation):
    study = federation.propose(study_text("faults", TRAINING, MODEL))
    undisturbed = arrays_of(federation, federation.json("run", study)["run_id"])
    rng = random.Random(0)
    run = federation.start("run", study)
    next(line for line in run.stderr if line.startswith("count"))
    for kind in rng.sample(KINDS, len(KINDS)):
        strike(federation, kind, run, rng)
    wait_for(lambda: federation.runs("faults")[-1]["status"] not in ("running", "interrupted"))
    runs = federation.runs("faults")
    assert (len(runs), runs[-1]["status"]) == (2, "finished"), runs[-1]["reason"]
    assert arrays_of(federation, runs[-1]["id"]) == undisturbed
    assert federation.mlflow().get_run(runs[-1]["id"]).info.status == "FINISHED"
    assert {r["state_type"] for r in federation.flow_runs("faults")} == {"COMPLETED", "CRASHED"}
