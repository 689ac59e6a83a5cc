"""Run directories written without training, for the tools that only read them."""

import json
from dataclasses import replace
from functools import cache

from xbench.config import Config, load_config, resolve
from xbench.config.batching import cut_batch
from xbench.config.plan import Hardware, Plan
from xbench.config.schema import flatten
from xbench.rundir.identity import recipe_hash


@cache
def _config(overrides):
    return resolve(load_config("demo", overrides))


def write_run(folder, seed, top1, *overrides, status="finished", precision="fp32", losses=(2.0, 1.0), images="a"):
    """A run of two epochs, evaluated after each, that ends at `top1`."""
    config = replace(_config(("train.epochs=2", *overrides)), seed=seed)
    steps, batch = len(losses), config.train.global_batch
    plan = Plan(
        config, Hardware("cpu", "CPU", 1, 1, precision), cut_batch(config, 1, 1), 9, None, steps // 2 * batch, 2
    )
    leg = {
        "start_step": 0,
        "end_step": steps,
        "started": "2025-01-01T00:00:00+00:00",
        "seconds": 3725.0,
        "command": ["/opt/env/bin/python", "train.py", f"run.dir={folder.name}"],
        "git_commit": "abc1234",
        "versions": {"torch": "2.9.0"},
        "host": {"system": "Linux", "cpu": "Test CPU", "cores": 2},
        "environment": {},
        "device": {},
        "plan": plan.summary(),
        "execution": flatten(config, "execution"),
    }
    split = {"images": plan.train_images, "fingerprint": images}
    manifest = {
        "format_version": 1,
        "status": status,
        "legs": [leg],
        "own_model": None,
        "recipe_hash": recipe_hash(config),
        "initial_weights_hash": str(seed),
        "data": {"classes": ["x", "y"], "train": split, "val": split},
    }
    logs = {
        "steps": [
            {"step": step, "lr": config.optim.lr, "loss": loss, "grad_norm": None, "batch_hash": f"{seed}-{step}"}
            for step, loss in enumerate(losses, 1)
        ],
        "evals": [
            {"step": steps * epoch // 2, "epoch": epoch, "top1": top1 * epoch / 2, "top5": 99, "loss": 1, "count": 9}
            for epoch in (1, 2)
        ],
    }
    folder.mkdir(parents=True)
    defaults = flatten(Config())  # left out, because loading costs time for each key
    changed = {key: value for key, value in flatten(config).items() if value != defaults[key]}
    (folder / "config.yaml").write_text(json.dumps(changed))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for name, lines in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
