"""Writing a model as a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` loads."""

from pathlib import Path

from safetensors import SafetensorError
from timm.models._hub import save_for_hf

from xbench.errors import UserError
from xbench.files import atomic_folder, is_taken
from xbench.model.trained import Trained

ENTRY_VERSION = 1  # of what config.json holds under "xbench"


def export_model(trained: Trained, folder: Path) -> None:
    """The folder appears whole or not at all, and nothing is overwritten."""
    folder = folder.absolute()
    if is_taken(folder):
        raise UserError(f"{folder} already exists; choose a new folder, or remove it")
    data = trained.config.data
    preprocessing = {
        "input_size": (3, data.eval_size, data.eval_size),
        **{name: getattr(data, name) for name in ("mean", "std", "interpolation", "crop_pct", "crop_mode")},
    }
    task = trained.config.train.task
    entry = {"version": ENTRY_VERSION, "task": task, "max_side": data.max_side, "apply_exif": data.apply_exif}
    extras = {"label_names": trained.classes, "xbench": entry}
    try:
        with atomic_folder(folder) as partial:
            save_for_hf(trained.module, str(partial), extras, safe_serialization=True, data_config=preprocessing)
    except (OSError, SafetensorError) as error:  # safetensors wraps the errors of its writes
        raise UserError(f"cannot write {folder}: {error}") from error
