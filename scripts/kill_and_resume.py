"""Strike runs with seeded faults, resume them, and compare each with a straight run. It needs Linux.

python scripts/kill_and_resume.py [--trials 30 | --trial N ... | --kills N] [--seed 0] [--dir DIR] [key=value ...]
"""

import argparse
import os
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The same HLO passes, but less polished machine code: a quarter of the compile time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")

from scripts.fault_test.faults import FAULTS
from scripts.fault_test.leg import CONTEXT, ONE_PROCESS
from scripts.fault_test.trials import LAYOUTS, Bench, Trial, numbered_trial
from xbench.files import is_taken


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--trials", type=positive, default=30, metavar="N", help="run trials 1 to N (default: 30)")
    which.add_argument("--trial", type=positive, action="append", metavar="N", help="run this trial; may be repeated")
    which.add_argument("--kills", type=positive, metavar="N", help="one trial of N SIGKILLs, half of them in a save")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="a new folder in which to keep the runs")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    if args.dir and is_taken(args.dir):
        parser.error(f"--dir {args.dir} is not empty")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def chosen_trials(args: argparse.Namespace) -> list[Trial]:
    if args.kills:
        kills = [("SIGKILL", "SIGKILL in a save")[index % 2] for index in range(args.kills)]
        return [Trial(f"seed-{args.seed}-kills", ONE_PROCESS, kills)]
    return [numbered_trial(number, args.seed) for number in dict.fromkeys(args.trial or range(1, args.trials + 1))]


def print_counts(struck: Counter[tuple[str, str]]) -> None:
    print(f"\n{'faults that struck':<30}" + "".join(f"{layout.name:>13}" for layout in LAYOUTS))
    for kind in FAULTS:
        print(f"{kind:<30}" + "".join(f"{struck[kind, layout.name]:>13}" for layout in LAYOUTS))


def main() -> int:
    args = parse()
    CONTEXT.set_forkserver_preload(["__main__", "xbench.train.fit", "xbench.data.augment.kernels"])
    trials, passed, began = chosen_trials(args), 0, time.monotonic()
    struck: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((args.dir or Path(scratch)).absolute(), len(trials[0].faults), args.overrides)
        for trial in trials:
            start = time.monotonic()
            outcome = bench.run(trial)
            passed += not outcome.failure
            struck.update((kind, trial.layout.name) for kind in outcome.struck)
            result = f"{'FAILED' if outcome.failure else 'passed'} in {time.monotonic() - start:.0f} s"
            print(f"{trial.name}, {trial.layout.name}: {result} ({'; '.join(trial.faults)})", flush=True)
            if outcome.failure:
                print(f"  {outcome.failure}\n{textwrap.indent(outcome.output[-3000:], '  | ')}", flush=True)
    print_counts(struck)
    minutes = (time.monotonic() - began) / 60
    print(f"\n{passed} of {len(trials)} trials ended as a straight run does, in {minutes:.1f} minutes")
    return 0 if passed == len(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
