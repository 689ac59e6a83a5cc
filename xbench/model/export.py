"""Writing a model as a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` loads."""

from pathlib import Path

from safetensors import SafetensorError
from timm.models._hub import save_for_hf

from xbench.errors import UserError
from xbench.files import atomic_folder, is_taken
from xbench.model.trained import Trained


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
    labels = {"label_names": trained.classes}
    try:
        with atomic_folder(folder) as partial:
            save_for_hf(trained.module, str(partial), labels, safe_serialization=True, data_config=preprocessing)
    except (OSError, SafetensorError) as error:  # safetensors wraps the errors of its writes
        raise UserError(f"cannot write {folder}: {error}") from error
