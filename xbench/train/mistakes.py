"""From a classifier's scores to its confusion counts, and its most confident mistakes with their pictures."""

import base64
import io

import numpy as np
from PIL import Image

from xbench.config.schema import DataConfig
from xbench.data import Source
from xbench.data.decode import decode
from xbench.rundir.mistakes import MOST_EXAMPLES, Example, Mistakes
from xbench.train.scores import Scores

_THUMBNAIL_SIDE = 128


def find_mistakes(step: int, scores: Scores, source: Source, data: DataConfig) -> Mistakes:
    labels, predictions, confidences = scores.labels, scores.predictions, scores.confidences
    has_answer = np.isfinite(confidences)
    pairs, images = np.unique(np.column_stack([labels, predictions])[has_answer], axis=0, return_counts=True)
    wrong = np.flatnonzero(has_answer & (labels != predictions))
    # Confidences that have rounded to 1 are told apart by their loss.
    most_confident = wrong[np.lexsort((-scores.losses[wrong], -confidences[wrong]))][:MOST_EXAMPLES]
    examples: list[Example] = [
        {
            "image": source.name(index),
            "label": int(labels[index]),
            "prediction": int(predictions[index]),
            "confidence": round(float(confidences[index]), 6),
            "thumbnail": _thumbnail(source, index, data),
        }
        for index in most_confident.tolist()
    ]
    counts = np.column_stack([pairs, images]).tolist()
    return {"step": step, "images": int(scores.readable.sum()), "counts": counts, "examples": examples}


def _thumbnail(source: Source, index: int, data: DataConfig) -> str | None:
    """The whole image, and none of its metadata. One that has gone since the evaluation is not waited for."""
    try:
        with source.reading():
            image = decode(source.read_keyed(index, 0), data).copy()  # a script may hold on to the original
    except OSError:
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BICUBIC)
    image.info.clear()
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80, optimize=True)
    return base64.b64encode(jpeg.getvalue()).decode()
