"""One data set's tokenised rows: on disk if it came from there, so that memory does not grow with it.

An entry is a folder. `rows` holds each row's ids, labels and JSON extras end to end, `index` one fixed-size record for
each row, `images` the paths of image files, and `tally.json` the counts, the findings and a checksum. An entry's name
covers the code that wrote it, so no other version ever reads it.
"""

import functools
import json
import logging
import os
import shutil
import struct
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
import xxhash
from filelock import FileLock

from horizon.data.encode import Encoded, Encoder
from horizon.data.images import is_path
from horizon.data.row import Record, Row, digest
from horizon.data.sources import DataSource, checksum, datasets_cache
from horizon.data.tally import Tally
from horizon.data.tokenise import tokenise
from horizon.errors import HorizonError

logger = logging.getLogger(__name__)

_INDEX = np.dtype([("offset", "<i8"), ("digest", "<u8"), ("lengths", "<i4", 2), ("extra_bytes", "<i4")])
"""The second length is that of a pair's rejected document, or 0."""
_INDEX_RECORD = struct.Struct("<qQiii")


class _CachedRow(NamedTuple):
    """One row as the cache stores it."""

    digest: int
    tokens: bytes
    """Each document's ids, then labels, of four bytes each."""
    lengths: tuple[int, int]
    extras: bytes
    image_paths: tuple[str, ...]


class Held:
    """Rows that were in memory to begin with."""

    def __init__(self, source: DataSource, encoder: Encoder) -> None:
        self.tally = Tally()
        self._rows: list[Row] = []
        digests = []
        for encoded in tokenise(source, lambda _, record: encoder(record, source.layout), encoder.args, parallel=False):
            self.tally.add(encoded.counts, encoded.findings, encoded.where)
            self._rows += encoded.rows
            digests += encoded.digests
        self.lengths = np.array([len(row) for row in self._rows], np.int32)
        self.digests = np.array(digests, np.uint64)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]


class Cached:
    """Rows that are read from the cache on disk as they are needed."""

    def __init__(self, source: DataSource, encoder: Encoder, identity: str) -> None:
        self._source, self._encoder = source, encoder
        key = digest(
            identity, source.label, source.span, vars(source.layout), encoder.identity, _code(), str(Path.cwd())
        )
        folder = datasets_cache() / "horizon" / f"{key:016x}"
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Ranks, and other runs, wait for the one that got here first.
            with FileLock(folder.with_suffix(".lock")):
                if _is_whole(folder):
                    logger.info("%s: using the tokens cached in %s.", source.label, folder)
                else:
                    if (folder / "tally.json").exists():
                        logger.info("%s: the cached tokens are damaged or stale, and are made again.", source.label)
                    _write(folder, source, encoder)
                self.tally = Tally.from_json(json.loads((folder / "tally.json").read_text())["tally"])
                self._index = np.fromfile(folder / "index", _INDEX)
                # Read, not mapped: mapped pages would count towards the process's memory.
                self._descriptor = os.open(folder / "rows", os.O_RDONLY)
        except OSError as error:
            raise HorizonError(
                f"Tokens cannot be cached in {folder.parent}: {error.strerror or error}. "
                "Make room there, or set HF_DATASETS_CACHE to another folder."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)
        self.lengths, self.digests = self._index["lengths"].max(1), self._index["digest"]

    def __getitem__(self, index: int) -> Row:
        offset, _, lengths, extra_bytes = self._index[index].item()
        length = int(lengths.sum())
        content = os.pread(self._descriptor, 8 * length + extra_bytes, offset)
        first, second = np.split(np.frombuffer(content, np.int32, 2 * length).copy(), [2 * lengths[0]])
        row = Row(*first.reshape(2, -1))
        row.rejected = Row(*second.reshape(2, -1)) if len(second) else None
        if extra_bytes:
            extras = json.loads(content[8 * length :])
            if self._source.table is not None:
                number, prompt_end = extras
                row = self._encoder.attachments(self._source.record(number), self._source.layout, row)
                row.prompt_end = prompt_end
                return row
            row.columns, row.images, inputs, row.prompt_end = extras
            row.inputs = {name: torch.tensor(values) for name, values in inputs.items()}
        return row


def load(source: DataSource, encoder: Encoder) -> Held | Cached:
    identity = None if encoder.raw or not source.sized else source.identity()
    return Held(source, encoder) if identity is None else Cached(source, encoder, identity)


@functools.cache
def _code() -> int:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return digest(transformers.__version__, tokenizers.__version__, [file.read_bytes() for file in files])


def _stamp(folder: Path, tally: Any) -> list[int]:
    """Changes if any byte of the entry does, or an image is replaced."""
    stamp = 0
    with (folder / "images").open() as paths:
        for line in paths:
            status = Path(json.loads(line)).stat()
            stamp = digest(stamp, status.st_size, status.st_mtime_ns)
    checksums = [xxhash.xxh3_64_intdigest(json.dumps(tally).encode())]
    for name in ("rows", "index"):
        checksums.append(checksum([folder / name]))
    return [stamp, *checksums]


def _is_whole(folder: Path) -> bool:
    try:
        saved = json.loads((folder / "tally.json").read_text())
        return bool(saved["stamp"] == _stamp(folder, saved["tally"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _write(folder: Path, source: DataSource, encoder: Encoder) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tally = Tally()
    try:
        with (
            (folder / "rows").open("wb") as rows,
            (folder / "index").open("wb") as index,
            (folder / "images").open("w") as images,
        ):
            work = functools.partial(_entries, source, encoder)
            for encoded, entries in tokenise(source, work, encoder.args, parallel=True):
                tally.add(encoded.counts, encoded.findings, encoded.where)
                for entry in entries:
                    index.write(_INDEX_RECORD.pack(rows.tell(), entry.digest, *entry.lengths, len(entry.extras)))
                    rows.write(entry.tokens + entry.extras)
                    images.writelines(json.dumps(path) + "\n" for path in entry.image_paths)
            for file in (rows, index, images):
                file.flush()
                os.fsync(file.fileno())
        # Written last: without it, the entry does not count.
        saved = tally.to_json()
        (folder / "tally.json").write_text(json.dumps({"tally": saved, "stamp": _stamp(folder, saved)}))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _entries(source: DataSource, encoder: Encoder, number: int, record: Record) -> tuple[Encoded, list[_CachedRow]]:
    """The record's counts and findings, and its rows as bytes, which a worker sends back faster than it would rows."""
    encoded = encoder(record, source.layout)
    entries = [_entry(source, number, *each) for each in zip(encoded.rows, encoded.digests, strict=True)]
    return encoded._replace(rows=[]), entries


def _entry(source: DataSource, number: int, row: Row, row_digest: int) -> _CachedRow:
    extras = b""
    if row.columns or row.images or row.inputs or row.prompt_end:
        # A table's columns may hold anything, so its row is looked up again. A text file's fit in JSON.
        if source.table is not None:
            extras = json.dumps([number, row.prompt_end]).encode()
        else:
            inputs = {name: value.tolist() for name, value in row.inputs.items()}
            extras = json.dumps([row.columns, row.images, inputs, row.prompt_end]).encode()
    paths = tuple(filter(is_path, row.images))
    tokens = b"".join(document.input_ids.tobytes() + document.labels.tobytes() for document in row.documents)
    return _CachedRow(row_digest, tokens, (len(row.input_ids), len(row.rejected or ())), extras, paths)
