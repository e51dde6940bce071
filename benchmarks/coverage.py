"""How often 95% intervals cover the truth, with random sites and with imputed values.

python benchmarks/coverage.py [--sets 200] [CASE ...]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from simulations import CASES, covered

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=200)
parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
given = parser.parse_args()
for name in given.cases or CASES:
    found = covered(CASES[name], given.sets)
    shares = (f"{term} {share:.1%} (bias {bias:+.2f} SE)" for term, (share, bias) in found.items())
    print(f"{name}: {', '.join(shares)}", flush=True)
