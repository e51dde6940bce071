"""Our round beside Flower's and NVFlare's, in one run, as ratios.

    uv run python benchmarks/peers.py PEERS --flower FLOWER_PYTHON [--nvflare NVFLARE_PYTHON]

PEERS is the folder with flower_round.py and nvflare_round.py, whose docstrings say how to install
each peer. Flower runs with the allocator settings that suit it best. A ratio above 1 is our win.
With --distant, every silo's link has 100 Mbit/s and 25 ms of delay, and Flower has no masks.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SIZES = ["4x1e3", "4x1e6", "10x1e6", "4x1e7"]
TUNED = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


def timed(python, script, *words, env=None):
    command = [str(word) for word in (python, script, *words)]
    output = subprocess.check_output(command, text=True, env=os.environ | (env or {}))
    return json.loads(output.splitlines()[-1])


def distant(args, shape):
    ours = sys.executable, HERE / "round.py", *shape, "--rounds", 7, "--bits", 8
    theirs = args.flower, HERE / "plugins" / "distant_flower.py", 0.025, 100
    theirs += args.peers / "flower_round.py", *shape, "--mode", "legacy", "--rounds", 4
    one = timed(*ours, "--delay-ms", 25, "--mbit", 100)["median_round_s"]
    other = timed(*theirs, env=TUNED)["median_round_s"]
    print(f"{shape}: cosilo --bits 8 {one:.2f} s, flower legacy {other:.2f} s, {other / one:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--flower", required=True)
    parser.add_argument("--nvflare")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="each SILOSxPARAMS")
    parser.add_argument("--modes", nargs="+", default=["legacy-secagg", "legacy", "deploy"])
    parser.add_argument("--distant", action="store_true")
    args = parser.parse_args()
    for size in args.sizes:
        silos, params = size.split("x")
        shape = "--silos", silos, "--params", params
        if args.distant:
            distant(args, shape)
            continue
        rounds = 8 if float(params) > 1e6 else 60
        ours = sys.executable, HERE / "round.py", *shape, "--rounds", rounds
        seconds = {
            "cosilo": timed(*ours),
            "cosilo --quorum": timed(*ours, "--quorum", 2 * int(silos) // 3 + 1),
            "cosilo --bits 8": timed(*ours, "--bits", 8),
        }
        for mode in args.modes:
            few = 3 if mode.startswith("deploy") else 6 if float(params) > 1e6 else 60
            script, words = (
                args.peers / "flower_round.py",
                (*shape, "--mode", mode, "--rounds", few),
            )
            seconds[f"flower {mode}"] = timed(args.flower, script, *words, env=TUNED)
        if args.nvflare:
            script, words = args.peers / "nvflare_round.py", (*shape, "--mode", "deploy-tuned")
            seconds["nvflare deploy-tuned"] = timed(args.nvflare, script, *words, "--rounds", 4)
        medians = {name: found["median_round_s"] for name, found in seconds.items()}
        print(f"\nK={silos}, D={params}", flush=True)
        for name, median in medians.items():
            line = f"  {name:22} {median:8.4f} s"
            if name.startswith("cosilo"):
                line += f"   mean {seconds[name]['mean_round_s']:.4f} s"
            else:
                plain, quorum = median / medians["cosilo"], median / medians["cosilo --quorum"]
                line += f"   {plain:6.2f}x   {quorum:6.2f}x with --quorum"
                line += f"   {median / medians['cosilo --bits 8']:6.2f}x with --bits 8"
            print(line, flush=True)


if __name__ == "__main__":
    main()
