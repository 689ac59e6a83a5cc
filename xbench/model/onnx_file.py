"""Converting a model to ONNX, and holding the result to the model."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbench import keyed
from xbench.errors import UserError, reason_of
from xbench.model.trained import Trained

INPUT, OUTPUT = "images", "logits"
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_OPSET = 18  # the oldest that torch's exporter writes without converting
_TRACED_BATCH = 2  # the tracer takes a size of 1 for a constant
_CHECKED_BATCHES = (1, 3)
_TOLERANCE = 1e-3  # of the largest logit
_NEAR_ZERO = 1e-6
_ONE_FILE_BYTES = 1536 * 2**20  # a protobuf ends at 2 GiB, and from here on torch puts the weights beside it
_LONGEST_REASON = 300


def write_onnx(trained: Trained, path: Path, metadata: Mapping[str, Any], *, one_file: bool) -> None:
    """Each value of `metadata` is stored as JSON. If this raises, the caller removes what is in `path`'s folder."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise UserError(f"--onnx needs {', '.join(missing)}: install xbench[onnx]")
    is_large = sum(tensor.nbytes for tensor in trained.module.state_dict().values()) > _ONE_FILE_BYTES
    if is_large and one_file:
        raise UserError(
            f"{trained.config.model.name} is too large for one ONNX file. Give --out a folder, in which the weights "
            "get a file of their own"
        )
    batches = [_noise(trained, rows) for rows in _CHECKED_BATCHES]
    with _refusing(trained, "it fails on images of data.eval_size"), torch.no_grad():
        expected = [trained.module(images).numpy() for images in batches]
    if not all(np.isfinite(logits).all() for logits in expected):
        raise UserError("--onnx: the model's outputs are not finite, so they cannot be checked; take other weights")

    with _refusing(trained, "torch cannot convert it"):
        program = _converted(trained)
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(path, external_data=is_large)
    del program  # onnxruntime is about to load a copy of the weights

    with _refusing(trained, "onnxruntime cannot run the result"):
        results = _run(path, batches)
    for ours, theirs in zip(results, expected, strict=True):
        limit = _TOLERANCE * np.abs(theirs).max() + _NEAR_ZERO
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=limit):
            raise _cannot_export(trained, f"onnxruntime gives other logits than torch for a batch of {len(theirs)}")


def _noise(trained: Trained, rows: int) -> Tensor:
    size = trained.config.data.eval_size
    assert size
    noise = keyed.uniform(0, "onnx check", rows, range(rows), 3 * size * size)
    return torch.from_numpy(noise * 2 - 1).float().view(rows, 3, size, size)


def _converted(trained: Trained) -> Any:
    # Left to trace by itself, the exporter would end up fixing any branch on values at what this sample takes.
    sample = (_noise(trained, _TRACED_BATCH),)
    traced = torch.export.export(trained.module, sample, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    program = torch.onnx.export(
        traced,
        sample,
        dynamo=True,
        dynamic_shapes=({0: "batch"},),
        input_names=[INPUT],
        output_names=[OUTPUT],
        opset_version=_OPSET,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exports
    return program


def _run(path: Path, batches: list[Tensor]) -> list[np.ndarray]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports on the model to its makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run([OUTPUT], {INPUT: images.numpy()})[0] for images in batches]


@contextmanager
def _refusing(trained: Trained, cause: str) -> Iterator[None]:
    """Any failure inside becomes one message, without the pages that the exporter logs and prints."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # the exporter and the runtime share no base class
        raise _cannot_export(trained, f"{cause} ({_first_cause(error)})") from error
    finally:
        logging.disable(disabled)


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return reason_of(error).splitlines()[0][:_LONGEST_REASON]


def _cannot_export(trained: Trained, cause: str) -> UserError:
    return UserError(
        f"--onnx: cannot export {trained.config.model.name}, since {cause}. Nothing was written. "
        "Without --onnx, export writes a folder that timm loads"
    )
