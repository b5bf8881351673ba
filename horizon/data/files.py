"""Rows of JSON, CSV and text files.

These are not read through Arrow, which would lose line numbers, guess types in CSV ("007" becomes 7, "NA" a null) and
give each tool call's arguments the keys of every other call.
"""

import csv
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from lzma import LZMAError
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from horizon.data.row import MAX_ROW_CHARACTERS, Finding, Record, brief, first_line
from horizon.errors import UsageError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_SPACE = re.compile(r"\s*")
_TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"


class _NumberedRow(NamedTuple):
    line: int
    values: Any
    findings: tuple[Finding, ...] = ()


NumberedRows = Iterator[_NumberedRow]


def kind_of(path: Path) -> str:
    """The suffix that tells a file's format, under any compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


def read_file(path: Path) -> Iterator[Record]:
    folder = str(path.parent.absolute())
    reader = READERS[kind_of(path)]
    for line, values, findings in reader(path):
        yield Record(values, f"{path}, line {line}", folder, from_csv=reader is _read_csv, findings=findings)


def _lines(path: Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    count = 0
    try:
        compression = fsspec.utils.infer_compression(path.name)
        with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rt", compression, "utf-8-sig") as file:
            while line := file.readline(limit):
                count += 1
                if len(line) == limit:
                    raise UsageError(f"{path}, line {count}: {_TOO_LONG}. Split it into shorter rows.")
                yield line
    except UnicodeDecodeError as error:
        count += error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {count}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, LZMAError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {first_line(error)}. Check the file.") from None


def _bad_json(path: Path, line: int, error: Exception, fix: str) -> UsageError:
    if isinstance(error, RecursionError):
        return UsageError(f"{path}, line {line}: the row is nested too deeply. Flatten it.")
    cause = first_line(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return UsageError(f"{path}, line {line}: this is not valid JSON ({cause}). {fix}")


class _Decoder(json.JSONDecoder):
    """Notices a key that is written twice, as when two messages run together. JSON keeps only its last value."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._object)
        self._findings: list[Finding] = []

    def take_findings(self) -> tuple[Finding, ...]:
        findings, self._findings = self._findings, []
        return tuple(findings)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            problem, fix = "a key is written twice, and only its last value is read", "Write each key once"
            self._findings += [Finding(problem, f"{brief(k)}: {brief(v)}", fix) for k, v in pairs if v != values[k]]
        return values


def _read_json_lines(path: Path) -> NumberedRows:
    decoder = _Decoder()
    for number, line in enumerate(_lines(path), 1):
        # Files joined with `cat` carry their byte-order marks along.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield _NumberedRow(number, decoder.decode(line), decoder.take_findings())
            except (ValueError, RecursionError) as error:
                fix = "Write one whole object on each line, or name the file .json if it holds one array."
                raise _bad_json(path, number, error, fix) from None


def _read_json(path: Path) -> NumberedRows:
    """An array of objects, or objects one after another, which is what many tools write under this suffix."""
    text = "".join(_lines(path, limit=-1))
    decoder = _Decoder()
    line, counted = 1, 0

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip(0)
    in_array = text.startswith("[", position)
    position = skip(position + in_array)
    try:
        while not text.startswith("]", position) if in_array else position < len(text):
            line += text.count("\n", counted, position)
            counted = position
            values, end = decoder.raw_decode(text, position)
            if end - position > MAX_ROW_CHARACTERS:
                raise UsageError(f"{path}, line {line}: {_TOO_LONG}. Split it into shorter rows.")
            yield _NumberedRow(line, values, decoder.take_findings())
            position = skip(end)
            if in_array and not text.startswith("]", position):
                if not text.startswith(",", position):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
                position = skip(position + 1)
        if in_array and skip(position + 1) < len(text):
            raise json.JSONDecodeError("Text after the array", text, skip(position + 1))
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise _bad_json(path, getattr(error, "lineno", line), error, "Mend it there.") from None


def _read_csv(path: Path) -> NumberedRows:
    """CSV or TSV with a header. Every value stays text."""
    lines = _lines(path)
    skipped = 0
    for header in lines:
        # Excel may announce its separator on a line of its own.
        if header.strip(",;\t \n") and not re.fullmatch(r'"?sep=."?\n', header):
            break
        skipped += 1
    else:
        return
    separator = max("\t,;" if kind_of(path) == ".tsv" else ",;\t|", key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    spaced = f"{separator} " in header
    # Many programs write tabs between values and never quote them. One that quotes its header surely does.
    may_be_unquoted = separator == "\t" and '"' not in header
    lines, written = itertools.tee(itertools.chain([header], lines))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UsageError(f"{path}, line {line}: two columns are named {brief(repeated[0])}. Rename one.")
        width = max(index for index, name in enumerate(names, 1) if name or index == 1)
        line = skipped + reader.line_num + 1
        list(itertools.islice(written, reader.line_num))
        for cells in reader:
            row_lines = list(itertools.islice(written, skipped + reader.line_num + 1 - line))
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
                if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                    raise UsageError(
                        f"{path}, line {line}: {len(cells)} values under a header of {width} ({brief(names[:width])}). "
                        f"Start the file with its header, and put quotes around text that holds {separator!r}."
                    )
                findings = _check_quotes(f"{path}, line {line}", row_lines, cells) if may_be_unquoted else ()
                values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
                # Row numbers have no name either, as pandas writes them.
                if unnamed := [
                    cell for name, cell in zip(names, cells, strict=False) if not name and " " in cell.strip()
                ]:
                    findings += (
                        Finding("a column with no name is not read", brief(unnamed[0]), "Name it in the header"),
                    )
                yield _NumberedRow(line, values, findings)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: {first_line(error)}. Close every quote, and double the quotes inside a value."
        ) from None


def _check_quotes(where: str, lines: list[str], cells: list[str]) -> tuple[Finding, ...]:
    """Look for quote marks in a row of a TSV file that may be text, although they were read as CSV quoting."""
    fields = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    fix = 'To keep a quote mark, write the value as """text""", or use JSONL'
    if len(fields) > 1 and len(cells) > 1 and all(len(each) == len(cells) and each[0].strip() for each in fields):
        raise UsageError(
            f"{where}: a quote opens here and joins {len(fields)} lines that each look like a row. "
            f"{fix}. If they are one row, put quotes around the header's names."
        )
    quoted = {field.strip() for each in fields for field in each}
    needless = [cell for cell in cells if cell and '"' not in cell and f'"{cell}"' in quoted]
    problem = "the quote marks around a value are read as CSV quoting, and removed"
    return tuple(Finding(problem, brief(f'"{cell}"'), fix) for cell in needless[:1])


def _read_text(path: Path) -> NumberedRows:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield _NumberedRow(number, {"text": line.removesuffix("\n")})


READERS: dict[str, Callable[[Path], NumberedRows]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".txt": _read_text,
}
