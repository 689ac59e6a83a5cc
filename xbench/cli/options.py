"""Arguments that several commands share."""

import argparse
from dataclasses import replace
from pathlib import Path

from xbench.config import Config, load_config, override
from xbench.config.paths import expand_home
from xbench.config.schema import DeviceConfig, ModelConfig
from xbench.config.stored import is_run, run_holding
from xbench.errors import UserError
from xbench.metrics import describe_scores
from xbench.rundir.run import Run


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="NAME_OR_PATH", help="a shipped recipe, a YAML file or a run directory (default: the demo)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change; see docs/config.md")


def config_from(args: argparse.Namespace) -> Config:
    return load_config(args.config, args.overrides)


def on_this_machine(stored: Config) -> Config:
    """The hardware that a stored config ran on says nothing of this one's."""
    return replace(stored, device=DeviceConfig(), data=replace(stored.data, workers=None))


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "items", nargs="*", metavar="[RUN_OR_FILE] key=value", help="a run directory or a checkpoint, then overrides"
    )
    parser.add_argument("--config", metavar="NAME_OR_PATH", help="describes a checkpoint that is not in a run")
    parser.add_argument("--ema", action="store_true", help="take the EMA weights")


def weights_config(args: argparse.Namespace, needed: tuple[str, ...]) -> Config:
    """The config of a trained model: its run's if it has one, and otherwise not the demo's but the defaults.

    It is refused if the run's script gave it any of the `needed` parts.
    """
    items = list(args.items)
    source = expand_home(items.pop(0)) if items and ("=" not in items[0] or Path(items[0]).exists()) else None
    if source and not source.exists():
        raise UserError(
            f"there is no run or file {source}; for timm's weights, use model.name=... model.pretrained=true"
        )
    home = run_holding(source) if source else None
    if source and not args.config and (home or is_run(source)):
        Run.open(home or source).check_config()
    config = load_config(args.config or home) if args.config or home else Config()
    run = Run.open(home) if home else None
    if run and (timm_model := run.manifest["timm_model"]) and not args.config:
        config = override(config, {"model.name": timm_model["name"]})
        config = replace(config, model=ModelConfig(**timm_model))
    if source:
        config = override(
            config, {"model.checkpoint": source, "model.pretrained": False, "model.checkpoint_ema": False}
        )
    config = override(on_this_machine(config) if home else config, items)
    if run and (missing := [part for part in config.run.own_parts if part in needed]):
        raise UserError(_needs_the_script(run, missing, scoring="task" in needed))
    return override(config, {"model.checkpoint_ema": True}) if args.ema else config


def _needs_the_script(run: Run, missing: list[str], *, scoring: bool) -> str:
    names = {part: record["name"] for part, record in run.legs[-1]["parts"].items()}
    own = " and ".join(names.get(part, "data set") for part in missing)
    text = f"{run.dir} was trained with your own {own}, which this command cannot rebuild. "
    if scoring:
        arguments = ", ".join(f"{'val_set' if part == 'data' else part}=..." for part in missing)
        text += f"Call xbench.evaluate(config, {arguments}) with model.checkpoint={run.dir}"
    else:
        text += "Load its weights.safetensors into your model"
    if "task" not in missing:
        settings = {"model": "model.name and model.args if timm can build the model", "data": "data.root"}
        text += f", or give {' and '.join(settings[part] for part in missing)}"
    return text + (
        f". Its last evaluation: {describe_scores(run.evals[-1], run.metrics)}" if scoring and run.evals else ""
    )
