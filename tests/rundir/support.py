"""A very small run for the tests that spoil one."""

from pathlib import Path

from tests.support import TINY, train

# 9 steps an epoch, with an evaluation after each.
QUICK = ("model.args.depth=1", "model.args.patch_size=14", "model.args.embed_dim=8", "model.args.num_heads=1")
QUICK += ("augment.policy=null", "train.global_batch=1000", "train.epochs=2", "train.eval_every=1")
QUICK += ("train.ema_decay=0.9", "run.checkpoint_steps=5", "run.log_every=1", "run.retry_seconds=0.1")
QUICK_ARGUMENTS = (*TINY, *QUICK)


def quick(folder, *overrides, **parts):
    return train(folder, *QUICK, *overrides, **parts)


def checkpoint(folder, step):
    return Path(folder, "checkpoints", f"step-{step:08d}.safetensors")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder): path.read_bytes() for path in files if path.name not in (".lock", ".claim")}


def assert_same_logs(folder, reference):
    for name in ("steps.jsonl", "evals.jsonl"):
        assert (folder / name).read_bytes() == (reference / name).read_bytes()
