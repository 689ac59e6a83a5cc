"""Reading a table from CSV, TSV, JSON Lines or Parquet."""

import json
import math
from pathlib import Path
from typing import Any

from xbench.data.failures import describe
from xbench.data.sources.parquet import opened_parquet
from xbench.data.tables.delimited import parse_delimited
from xbench.data.tables.table import Cell, Row, Table, tidy
from xbench.errors import ReadFailed, UserError

MAX_BYTES = 2**30
_PANDAS_INDEX = "__index_level_"
_DELIMITED, _JSON_LINES, _PARQUET = (".csv", ".tsv", ".tab", ".txt"), (".jsonl", ".ndjson"), (".parquet",)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (*_DELIMITED, *_JSON_LINES, *_PARQUET)


def read_table(path: Path) -> Table:
    if not is_table(path):
        raise UserError(f"{path} is not a .csv, .tsv, .jsonl or .parquet file. Save the table as one of those.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 30} GiB, too large for a table of labels.")
        table = _parse(path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8; spreadsheets call that CSV UTF-8.") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read the table {path}: {error.strerror}.") from error
    except OSError as error:
        raise ReadFailed(f"Cannot read the table {path}: {describe(error)}.") from error
    if not table.rows:
        raise UserError(f"{path} has no rows of data.")
    return table


def _parse(path: Path) -> Table:
    if path.suffix.lower() in _PARQUET:
        return _parquet(path)
    text = path.read_text(encoding="utf-8-sig")
    return _json_lines(path, text) if path.suffix.lower() in _JSON_LINES else parse_delimited(path, text)


def _json_lines(path: Path, text: str) -> Table:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line, parse_int=str, parse_float=str)
            if not isinstance(records[number], dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(f"line {number} of {path} is not one JSON object ({cause}). Write one a line.") from error
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = [Row(number, [_cell(record.get(name)) for name in names]) for number, record in records.items()]
    return Table(path, list(map(tidy, names)), rows)


def _parquet(path: Path) -> Table:
    with opened_parquet(path) as file:
        names = [field.name for field in file.schema_arrow if "binary" not in str(field.type)]
        holds_images = len(names) < len(file.schema_arrow)
        columns = [column.to_pylist() for column in file.read(names).columns]
    if holds_images and len(names) < 2:
        raise UserError(f"{path} holds the images themselves. Run `xbench pack {path.parent} NEW` and use NEW.")
    rows = [Row(number, list(map(_cell, values))) for number, values in enumerate(zip(*columns, strict=True), 1)]
    return Table(path, ["" if name.startswith(_PANDAS_INDEX) else tidy(name) for name in names], rows, "row")


def _cell(value: Any) -> Cell:
    return [_text(item) for item in value] if isinstance(value, list) else _text(value)


def _text(value: Any) -> str:
    is_empty = value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell
    return "" if is_empty else tidy(str(value))
