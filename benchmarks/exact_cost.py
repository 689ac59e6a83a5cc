"""What exact mode costs: seconds per step beside the ordinary mode, taking turns in one run.

python [-m torch.distributed.run --nproc_per_node N] benchmarks/exact_cost.py [--config NAME] [key=value ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch.distributed as dist

import xbench
from xbench.cli.options import add_config_arguments, config_from
from xbench.device.joining import launched_processes

STEPS, ROUNDS = 10, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_config_arguments(parser)
    config = config_from(parser.parse_args())
    if launched_processes() > 1:
        dist.init_process_group()  # once, for all the runs
    speeds: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(2 * ROUNDS):
            exact = bool(turn % 2)
            settings = {"device.exact": exact, "train.stop_at_step": 2 * STEPS, "run.log_every": STEPS}
            result = xbench.fit(xbench.override(config, {**settings, "run.dir": Path(scratch, str(turn))}), quiet=True)
            if result.dir.is_relative_to(scratch):  # rank 0
                speeds[exact].append(xbench.Run.open(result.dir).timing[-1]["images_per_s"])  # after warming up
    if speeds[True]:
        plain, exact_speed = (statistics.median(speeds[mode]) for mode in (False, True))
        print(f"{config.model.name} on {launched_processes()} process(es): {plain:,.0f} images/s, ", end="")
        print(f"exact {exact_speed:,.0f}: {plain / exact_speed:.2f}x the time")


if __name__ == "__main__":
    main()
