"""mistakes.json: what a classifier confused in one evaluation, kept so that a report needs no data."""

import json
from typing import Any, TypedDict, cast

import xxhash

from xbench.errors import UserError
from xbench.rundir.run import Run
from xbench.rundir.shapes import misfit

MISTAKES = "mistakes.json"
FORMAT_VERSION = 1
MOST_EXAMPLES = 24


class Example(TypedDict):
    image: str
    label: int
    prediction: int
    confidence: float
    thumbnail: str | None  # a JPEG in base64; None if the image could not be read again


class Mistakes(TypedDict):
    step: int
    images: int  # that were scored; one whose output is not finite is in no count
    counts: list[list[int]]  # label, prediction and images, for each pair that occurs
    examples: list[Example]  # the most confident first


class UnusableMistakes(UserError):
    """The text says why, and follows the file's name."""


class StaleMistakes(UnusableMistakes):
    """A sound file, but of weights that the run does not have."""


def encode_mistakes(mistakes: Mistakes, run_hash: str) -> bytes:
    fields = {"format_version": FORMAT_VERSION, "run_hash": run_hash, **mistakes}
    return json.dumps({**fields, "checksum": _checksum(fields)}, separators=(",", ":")).encode() + b"\n"


def read_mistakes(run: Run) -> Mistakes | None:
    """None if the run has no such file. Raises `UnusableMistakes` unless it is the run's own, of a saved step."""
    try:
        fields = json.loads((run.dir / MISTAKES).read_bytes())
        version, stored_checksum = int(fields["format_version"]), fields.pop("checksum", None)
        is_unchanged = stored_checksum == _checksum(fields)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnusableMistakes(f"cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise UnusableMistakes("is damaged") from error
    if version > FORMAT_VERSION:
        raise UnusableMistakes(f"has format version {version}, above this xbench's {FORMAT_VERSION}; upgrade it")
    if not is_unchanged or misfit(fields, Mistakes):
        raise UnusableMistakes("is not as the run wrote it")
    if fields.get("run_hash") != run.manifest.get("run_hash"):
        raise StaleMistakes("is another run's")
    mistakes = cast(Mistakes, fields)
    if mistakes["step"] > run.saved_step:
        raise StaleMistakes(f"is of step {mistakes['step']:,}, which the run has not saved")
    if not _is_possible(mistakes, len(run.classes)):
        raise UnusableMistakes("holds values that no evaluation of this run gives")
    return mistakes


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _is_possible(mistakes: Mistakes, classes: int) -> bool:
    """A model may have more outputs than there are classes, so a prediction has no upper limit."""
    counts, examples = mistakes["counts"], mistakes["examples"]
    if any(len(entry) != 3 or entry[2] <= 0 for entry in counts) or len(examples) > MOST_EXAMPLES:
        return False
    pairs = [*(entry[:2] for entry in counts), *([each["label"], each["prediction"]] for each in examples)]
    return (
        all(0 <= label < classes and prediction >= 0 for label, prediction in pairs)
        and all(0 <= example["confidence"] <= 1 for example in examples)
        and sum(entry[2] for entry in counts) <= mistakes["images"]
    )
