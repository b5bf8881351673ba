"""Where rows come from: files, folders, the Hub and Python objects."""

import difflib
import glob
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import RepositoryNotFoundError

from horizon.config import DatasetSpec
from horizon.data.catalog import CATALOG, look_up
from horizon.data.files import READERS, kind_of, read_file
from horizon.data.row import Record, brief, digest, first_line
from horizon.data.shapes import RowSchema
from horizon.errors import UsageError

logger = logging.getLogger(__name__)

_KINDS = (*READERS, ".parquet", ".arrow")
_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_HUB_TIMEOUT_SECONDS = 10


@dataclass
class DataSource:
    """One data set, which can be read any number of times."""

    label: str
    read: Callable[[int], Iterator[Record]]
    """The rows of a given epoch."""
    layout: RowSchema = field(default_factory=RowSchema)
    weight: float = 1.0
    span: tuple[int, int | None] = (0, None)
    """The range of rows that is used."""
    files: list[Path] = field(default_factory=list)
    table: Any = None
    """The `datasets.Dataset` behind `read`, if its rows are on disk."""
    sized: bool = True

    def records(self, epoch: int = 0) -> Iterator[Record]:
        # An iterable may reshuffle each epoch, which would move rows in and out of a range.
        return itertools.islice(self.read(epoch if self.span == (0, None) else 0), *self.span)

    def record(self, index: int) -> Record:
        index += self.span[0]
        folder = self.files[0].parent if self.files else Path()
        return Record(self.table[index], f"{self.label}, row {index + 1}", str(folder.absolute()), True)

    def narrowed(self, start: int, stop: int | None) -> "DataSource":
        """The same data set with only these of its rows."""
        first, last = self.span
        stops = [end for end in (last, None if stop is None else first + stop) if end is not None]
        return replace(self, span=(first + start, min(stops, default=None)))

    def identity(self) -> str | None:
        """A digest that changes whenever the rows do. None for rows in memory, which are not cached."""
        if self.table is not None:
            arrow_files = [Path(file["filename"]) for file in self.table.cache_files]
            return f"{self.table._fingerprint} {_stamp(arrow_files)}"
        return _data_checksum(self.files) if self.files else None


def checksum(files: list[Path]) -> int:
    """Of the files' paths and content."""
    hasher = xxhash.xxh3_128()
    for path in files:
        hasher.update(os.fsencode(path.absolute()))
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.intdigest()


def _data_checksum(files: list[Path]) -> str:
    try:
        return f"{checksum(files):032x}"
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}. Check the file.") from None


def _stamp(files: list[Path]) -> str:
    """Changes when one of the files is written, even if its modification time is put back. It reads none of them."""
    statuses = [(str(file), file.stat()) for file in files if file.is_file()]
    return f"{digest([(name, status.st_size, status.st_ctime_ns) for name, status in statuses]):016x}"


def _table_cache(version: str) -> str:
    """A folder for one version of local files. `datasets` alone would tell versions apart only by their times."""
    return str(datasets_cache() / "horizon" / "tables" / version)


def datasets_cache() -> Path:
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets").expanduser()


def from_python(dataset: Any, label: str) -> DataSource:
    """A data set that was passed in: a list, a torch data set, or a Dataset or IterableDataset."""
    # Importing datasets takes a second or two, and whoever passes one of its objects has done it already.
    if (datasets := sys.modules.get("datasets")) and isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return _from_arrow(dataset, label, [])
    if isinstance(dataset, Mapping | str | bytes | Path | Iterator) or hasattr(dataset, "iloc"):
        raise UsageError(
            f"{label} is a {type(dataset).__name__}. Pass a list of rows, or one Dataset or IterableDataset."
        )
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    if not hasattr(dataset, "__getitem__" if sized else "__iter__"):
        raise UsageError(f"{label} is a {type(dataset).__name__}, which has no rows. Pass a list or a Dataset.")

    def read(epoch: int) -> Iterator[Record]:
        if not sized and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        rows = map(dataset.__getitem__, range(len(dataset))) if sized else dataset
        return (Record(values, f"{label}[{index}]") for index, values in enumerate(rows))

    return DataSource(label, read, sized=sized)


def from_spec(spec: DatasetSpec, dataset_dir: str, *, streaming: bool, evaluation: bool) -> DataSource:
    """A data set that a recipe names."""
    tags: dict[str, str] = {}
    if not os.path.isfile(spec.path) and (listed := look_up(spec, dataset_dir)):  # noqa: PTH113 (no error if too long)
        spec, tags = listed
    layout = RowSchema(spec.columns, spec.format, tags)
    splits = ["validation", "test", "train"] if evaluation else ["train"]
    split, _, rows = (spec.split or "").partition("[")
    source = _locate(spec, [split] if split else splits, streaming)
    if rows:
        source = source.narrowed(*_row_range(spec, source, streaming))
    return replace(source.narrowed(0, spec.max_rows), layout=layout, weight=spec.weight)


def _locate(spec: DatasetSpec, splits: list[str], streaming: bool) -> DataSource:
    location = os.path.expanduser(spec.path)  # noqa: PTH111 (an unknown user is a missing file, not an error)
    if spec.data_files and spec.path in _BUILDERS:
        location = "."  # `path: json`, as `load_dataset` and TRL take it.
    path = Path(location)
    if os.path.isdir(path):  # noqa: PTH112
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            return _from_arrow(_load(spec, splits, "load_from_disk", location), spec.path, [])
        if spec.name or (not spec.data_files and _lists_subsets(path / "README.md")):
            version = _stamp(sorted(file for file in path.rglob("*") if kind_of(file) in _KINDS))
            return _from_hub(spec, splits, streaming, _table_cache(version))
        if spec.data_files:
            patterns = [spec.data_files] if isinstance(spec.data_files, str) else spec.data_files
            files = [file for pattern in patterns for file in _matching_files(str(path / os.path.expanduser(pattern)))]  # noqa: PTH111
        else:
            files = _files_of_split(path, splits, spec.split is not None)
            shown = ", ".join(str(file.relative_to(path)) for file in files[:3])
            logger.info("%s: reading %s%s.", spec.path, shown, f" and {len(files) - 3:,} more" * (len(files) > 3))
    elif _is_hub_id(spec.path):
        _check_on_hub(spec.path)
        return _from_hub(spec, splits, streaming)
    else:
        if spec.name or spec.data_files:
            raise UsageError(f"{spec.path} is not a folder or a Hub id, so it takes no name or data_files. Check it.")
        files = _matching_files(location)
        if spec.split and splits != ["train"]:
            raise UsageError(
                f"{spec.path} has no split {brief(splits[0])}: files have only train. "
                "Remove split, or for evaluation set eval_split or eval_datasets."
            )
    kinds = {kind_of(file) for file in files}
    # A text file among others is more likely a licence than data.
    if kinds == {".txt"} or kinds <= set(READERS) - {".txt"}:
        return DataSource(spec.path, lambda _: itertools.chain.from_iterable(map(read_file, files)), files=files)
    if len(kinds) > 1:
        raise UsageError(f"{spec.path} mixes {' and '.join(sorted(kinds))} files. Choose some with data_files.")
    names = [glob.escape(str(file)) for file in files]
    cache = None if streaming else _table_cache(_data_checksum(files))
    options = {"data_files": names, "streaming": streaming, "cache_dir": cache}
    table = _load(spec, ["train"], "load_dataset", kinds.pop()[1:], **options)
    return _from_arrow(table, spec.path, files)


def _lists_subsets(card: Path) -> bool:
    """Whether a README is the card of a Hub repository, which says which files make each subset and split."""
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def _matching_files(pattern: str) -> list[Path]:
    names = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH113, PTH207
    files = sorted(Path(name) for name in names if Path(name).is_file())
    if not files:
        parent, name = os.path.split(pattern)
        near = difflib.get_close_matches(name, glob.glob("*", root_dir=parent or "."), n=1)  # noqa: PTH207
        fix = f"Did you mean {Path(parent, near[0])}?" if near else "Give a file, a folder or a Hub id (owner/name)."
        raise UsageError(f"No data file matches {pattern} (from {Path.cwd()}). {fix}")
    if known := [file for file in files if kind_of(file) in _KINDS]:
        return known
    raise UsageError(f"{files[0]} is not a kind of file that can be read. Save it as one of {', '.join(_KINDS)}.")


def _files_of_split(folder: Path, splits: list[str], asked: bool) -> list[Path]:
    """Files named after a split belong to it, as in `datasets`. If none is, they are all one set."""
    names = {
        file: str(file.relative_to(folder))
        for file in sorted(folder.rglob("*"))
        if kind_of(file) in _KINDS and file.is_file() and file.name != CATALOG and file.stem.lower() != "readme"
    }
    names = {file: name.lower() for file, name in names.items() if not re.search(r"(^|/)(\.|__)", name)}
    if not names:
        raise UsageError(f"{folder} holds no data files. Put files of these kinds there: {', '.join(_KINDS)}.")

    def named(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({_SPLIT_WORDS.get(split, re.escape(split.lower()))})(?![a-z])")
        return [file for file, name in names.items() if word.search(name)]

    for split in splits:
        if files := named(split):
            return files
    if any(map(named, _SPLIT_WORDS)) or (asked and splits != ["train"]):
        raise UsageError(f"No file in {folder} is named after the split {splits[0]}. Choose some with data_files.")
    return list(names)


def _is_hub_id(name: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name)
    return bool(shaped) and kind_of(Path(name)) not in _KINDS and not Path(name).parent.exists()


def _check_on_hub(name: str) -> None:
    """Check that the Hub has the data set. A mistyped folder looks like a Hub id, and `load_dataset` would retry."""
    cached = {folder.name.replace("_", "").lower() for folder in datasets_cache().glob("*___*")}
    if re.sub("[_/]", "", name).lower() in cached:
        return
    try:
        HfApi().dataset_info(name, timeout=_HUB_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        raise UsageError(
            f"{name} is not a local path, nor a Hub data set that you can read. Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, differs between releases of the Hub's client.
        raise UsageError(
            f"{name} is not a local path, and the Hub did not answer ({first_line(error)}). Check the name and network."
        ) from None


def _from_hub(spec: DatasetSpec, splits: list[str], streaming: bool, cache: str | None = None) -> DataSource:
    options = {"name": spec.name, "data_files": spec.data_files, "streaming": streaming, "cache_dir": cache}
    return _from_arrow(_load(spec, splits, "load_dataset", spec.path, **options), spec.path, [])


def _load(spec: DatasetSpec, splits: list[str], function: str, path: str, **options: Any) -> Any:
    import datasets

    try:
        loaded = getattr(datasets, function)(path, **options)
    except Exception as error:  # Each of its readers and file systems has errors of its own.
        raise UsageError(f"{spec.path} cannot be loaded: {first_line(error.__cause__ or error)}. Check it.") from None
    found = loaded if isinstance(loaded, dict) else {"train": loaded}
    for split in splits:
        if split in found:
            return found[split]
    raise UsageError(f"{spec.path} has no split {brief(splits[0])}. Set split to one of: {', '.join(map(str, found))}.")


def _from_arrow(dataset: Any, label: str, files: list[Path]) -> DataSource:
    sized = hasattr(dataset, "__len__")
    folder = str((files[0].parent if files else Path()).absolute())

    def read(epoch: int) -> Iterator[Record]:
        if not sized:
            dataset.set_epoch(epoch)
        return (Record(values, f"{label}, row {number}", folder, True) for number, values in enumerate(dataset, 1))

    return DataSource(label, read, files=files, table=dataset if sized and dataset.cache_files else None, sized=sized)


def _row_range(spec: DatasetSpec, source: DataSource, streaming: bool) -> tuple[int, int | None]:
    match = re.fullmatch(r"[^\[]+\[(-?\d{1,18}%?)?:(-?\d{1,18}%?)?\]", (spec.split or "").replace(" ", ""))
    if not match:
        raise UsageError(f"The split {brief(spec.split)} is not understood. Write it like train[:500] or train[10%:].")
    start, stop = match.groups()
    if not re.search("[-%]", f"{start}{stop}"):
        return int(start or 0), int(stop) if stop else None
    if streaming:
        raise UsageError(f"The split {brief(spec.split)} needs the number of rows, unknown when streaming. Count rows.")
    total = len(source.table) if source.table is not None else sum(1 for _ in source.records())
    ends = [end and (round(int(end[:-1]) * total / 100) if "%" in end else int(end)) for end in (start, stop)]
    return slice(*ends).indices(total)[:2]
