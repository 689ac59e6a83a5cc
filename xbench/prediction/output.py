"""Where a prediction's rows and features go, and the count of them. Only rank 0 writes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from xbench.errors import UserError
from xbench.prediction.answers import Row
from xbench.prediction.rounds import Labelled
from xbench.prediction.writing import CsvRows, FeatureRows, json_lines, naming_failures, whole_file
from xbench.words import counted


class Stream(Protocol):
    is_terminal: bool

    def write(self, content: bytes) -> None: ...

    def has_lost_its_reader(self) -> bool: ...


@dataclass(frozen=True)
class Wanted:
    """The rows go to `out`, or else to `stream`, or else into the result."""

    top_k: int | None = None
    out: Path | None = None
    features: Path | None = None
    stream: Stream | None = None
    json: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k must be 1 or more, not {self.top_k}")

    @property
    def files(self) -> dict[str, Path]:
        return {flag: path for flag, path in {"--out": self.out, "--features": self.features}.items() if path}

    @property
    def shows_progress(self) -> bool:
        """Rows that scroll by in a terminal show it themselves, and would break up a bar."""
        return not (self.quiet or (self.stream and self.stream.is_terminal))


@dataclass
class Predictions:
    """What `predict` found. Only rank 0 gets the rows and counts.

    Attributes:
        weights: Which weights were taken, in words.
        count: How many images have a row.
        rows: Each image's cells by column, in order. Empty if they went to a file.
        unreadable: For each image that has no row, a message by its name.
    """

    weights: str
    is_main: bool
    count: int = 0
    rows: list[Row] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)


class Output:
    def __init__(self, wanted: Wanted, weights: str, *, is_main: bool, say: Callable[[str], None]) -> None:
        self.result = Predictions(weights, is_main)
        self.images = 0  # so far, with or without a row
        self._wanted, self._say = wanted, say
        self._write_rows: Callable[[list[Row]], Any] = self.result.rows.extend
        self._write_features: FeatureRows | None = None
        self._files: dict[Path, BinaryIO] = {}

    def open(self, files: ExitStack, names: Sequence[str], feature_width: int) -> None:
        """The files appear when `files` is closed without an error."""
        wanted = self._wanted
        self._files = {path: files.enter_context(whole_file(path)) for path in wanted.files.values()}
        if wanted.features:
            self._write_features = FeatureRows(self._files[wanted.features], feature_width)
        if target := self._files[wanted.out] if wanted.out else wanted.stream:
            as_json = wanted.json or (wanted.out and wanted.out.suffix.lower() == ".jsonl")
            self._write_rows = (
                (lambda rows: target.write(json_lines(rows))) if as_json else CsvRows(target.write, names)
            )

    def write(self, batches: list[Labelled]) -> bool:
        """Returns whether anyone wants more."""
        wanted = self._wanted
        for batch in batches:
            for name, message in batch.skipped:
                self.result.unreadable[name] = message
                self._say(f"warning: {message}")
            with naming_failures(wanted.out):
                self._write_rows(batch.rows)
            if self._write_features and batch.features is not None:
                with naming_failures(wanted.features):
                    self._write_features(batch.features)
            self.result.count += len(batch.rows)
            self.images += len(batch.rows) + len(batch.skipped)
        return bool(wanted.files) or not (wanted.stream and wanted.stream.has_lost_its_reader())

    def finish(self, files: ExitStack) -> None:
        if not self.result.count:
            first = next(iter(self.result.unreadable.values()))
            which = "the image has no" if self.images == 1 else f"none of the {self.images:,} images has a"
            raise UserError(f"{which} prediction. {first}")
        for path, file in self._files.items():  # on a full disk, neither file appears without the other
            with naming_failures(path):
                if self._write_features and path == self._wanted.features:
                    self._write_features.write_header()
                file.flush()
        files.close()

    def summary(self, where: str) -> str:
        text = f"predicted {counted(self.result.count, 'image')} ({where})"
        if self._files:
            text += f"; wrote {' and '.join(map(str, self._files))}"
        if skipped := self.images - self.result.count:
            text += f"\nwarning: no row for {counted(skipped, 'image')}, named above"
        return text
