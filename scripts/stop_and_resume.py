"""Stop a run with SIGTERM, resume it, and hold its steps to those of a straight run on the CPU.

python scripts/stop_and_resume.py FOLDER [key=value]... -- python launch_xla.py train.py
"""

import subprocess
import sys
import time
from pathlib import Path

import xbench

TOLERANCE = 1e-4


def main() -> None:
    if "--" not in sys.argv[2:]:
        sys.exit(__doc__)
    split = sys.argv.index("--")
    (scratch, *settings), command = sys.argv[1:split], sys.argv[split + 1 :]
    folder, reference = Path(scratch, "stopped"), Path(scratch, "straight")
    settings += ["device.precision=fp32", "run.log_every=1"]
    command += [*settings, f"run.dir={folder}"]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        while first.poll() is None and not ((folder / "steps.jsonl").exists() and (folder / "steps.jsonl").read_text()):
            time.sleep(0.01)
        first.terminate()
    stopped = xbench.Run.open(folder)
    if stopped.status != "interrupted":
        sys.exit(f"after SIGTERM the run's status is {stopped.status}, and not interrupted")

    settings.append(f"train.stop_at_step={len(stopped.steps) + 5}")
    subprocess.run([*command, settings[-1]], check=True)
    xbench.fit(xbench.load_config(None, [*settings, "device.backend=cpu", f"run.dir={reference}"]), quiet=True)
    resumed = xbench.Run.open(folder)
    if resumed.legs[-1]["start_step"] != len(stopped.steps):
        sys.exit(f"the run stopped after step {len(stopped.steps)}, but resumed after {resumed.legs[-1]['start_step']}")
    for ours, theirs in zip(resumed.steps, xbench.Run.open(reference).steps, strict=True):
        same_inputs = (ours["batch_hash"], ours["lr"]) == (theirs["batch_hash"], theirs["lr"])
        if not same_inputs or abs(ours["loss"] - theirs["loss"]) > TOLERANCE:
            sys.exit(f"the resumed run has {ours}, and the CPU's has {theirs}")
    print(
        f"stopped after step {len(stopped.steps)}; all {len(resumed.steps)} losses are within {TOLERANCE} of the CPU's"
    )


if __name__ == "__main__":
    main()
