"""Filling in the image size, normalisation and evaluation crop that a config leaves to its model."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

from xbench.config.load import load_config
from xbench.config.schema import Config
from xbench.errors import UserError, did_you_mean

_INHERITED = ("crop_pct", "crop_mode", "interpolation", "mean", "std")


def resolve(config: Config) -> Config:
    """Give every unset preprocessing key the value of the model, or of the run it starts from."""
    data = config.data
    if all(getattr(data, name) is not None for name in ("image_size", "eval_size", *_INHERITED)):
        return config
    inherited = _preprocessing(config)
    size = data.image_size or inherited["image_size"]
    unset = {name: inherited[name] for name in _INHERITED if getattr(data, name) is None}
    return replace(config, data=replace(data, image_size=size, eval_size=data.eval_size or size, **unset))


def published_config(name: str, key: str = "model.name") -> dict[str, Any]:
    """timm's record of a model: its input size, normalisation and where its weights are."""
    import timm  # seconds to import, and most commands that load a config never get here
    from timm.models import _hub

    try:
        source, model = timm.models.parse_model_name(name)
    except ValueError as error:
        raise UserError(f"{key}: {error}") from error
    if source:
        read = _hub.load_model_config_from_path if source == "local-dir" else _hub.load_model_config_from_hf
        try:
            return read(model)[0]
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{key}: cannot read the config.json of {name}: {error}") from error
    if not timm.is_model(model):
        close = difflib.get_close_matches(model, timm.list_models(), 3)
        hint = did_you_mean(close, "timm.list_models() lists them")
        raise UserError(f"{key}: timm has no model {name!r}; {hint}")
    try:
        return (timm.models.get_pretrained_cfg(model) or timm.models.PretrainedCfg()).to_dict()
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(model.partition(".")[0] + ".*"))
        raise UserError(f"{key}: timm has no weights called {name!r}; it has {tags or 'none'}") from error


def _preprocessing(config: Config) -> dict[str, Any]:
    if config.model.checkpoint:
        source = Path(config.model.checkpoint).expanduser()
        homes = [source, *source.parents[:2]] if source.is_dir() or source.suffix == ".safetensors" else []
        if config.run.dir and not source.exists():  # a resumed run no longer needs the one that it started from
            homes = [Path(config.run.dir).expanduser()]
        for home in homes:
            if (home / "manifest.json").is_file() and (home / "config.yaml").is_file():
                return vars(load_config(home).data)
    published = published_config(config.model.name)
    size = config.model.args.get("img_size") or published["input_size"][-1]
    return {
        "image_size": size[-1] if isinstance(size, list) else size,
        "crop_pct": published.get("crop_pct") or 0.875,
        "crop_mode": published.get("crop_mode") or "center",
        "interpolation": published["interpolation"],
        "mean": [float(value) for value in published["mean"]],
        "std": [float(value) for value in published["std"]],
    }
