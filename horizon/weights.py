"""The run's weights: loaded when first needed, restored from a checkpoint, and exported."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from horizon.blueprint import Blueprint
from horizon.checkpoint import Checkpoint, OutputDir
from horizon.data import Data, Row
from horizon.dp import Ranks
from horizon.errors import UsageError
from horizon.model.source import Source
from horizon.stepper import Stepper
from horizon.store import Store
from horizon.store.files import ExportRecord

logger = logging.getLogger(__name__)


class Weights:
    def __init__(self, source: Source, blueprint: Blueprint, stepper: Stepper, data: Data, ranks: Ranks) -> None:
        self._source, self._blueprint, self._stepper, self._data, self._ranks = source, blueprint, stepper, data, ranks
        self._args = blueprint.args
        self._export_bytes = source.export_bytes(blueprint.layout)
        self.loaded = self._closed = False
        self.trained = False
        """Whether the store has been given over to a run, and so may no longer hold the original model."""

    def identity(self) -> dict[str, str]:
        """What must be the same for a checkpoint to be resumed."""
        model = self._ranks.on_main(lambda: self._source.fingerprint)
        lora = {"lora_alpha": str(self._args.lora_alpha)} if self._args.use_peft else {}
        return {"model": model, "data set": self._data.fingerprint, **lora}

    def discard(self) -> None:
        """Free the store. The next use loads the source again."""
        self._stepper.close()
        self.loaded = self.trained = False

    def close(self) -> None:
        self.discard()
        self._closed = True

    def restore(self, found: Checkpoint) -> Checkpoint:
        """Gives the checkpoint that the store now holds, which is an older one if `found` proves damaged."""
        self._stepper.runtime.updates.wait()
        if self._blueprint.adapters:
            self.load()  # The checkpoint leaves out the frozen base.
        self.loaded, store = False, self._stepper.runtime.store
        path, store.steps = self._ranks.on_each_host(lambda: (found.restore(store).path, store.steps))
        self.loaded = True
        return found if path == found.path else Checkpoint(path)

    @property
    def store(self) -> Store:
        """With every queued update applied."""
        self.load()
        self._stepper.runtime.updates.wait()
        return self._stepper.runtime.store

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("This trainer is closed, and its weights are gone: make a new one")

    def load(self) -> None:
        self.check_open()
        if not self.loaded:
            logger.info("Loading the weights into %.1f GiB of host memory.", self._stepper.store_bytes / 2**30)
            store = self._stepper.runtime.store
            if self._source.folder is None:
                self._stepper.finish_compiling()  # Random weights are drawn from torch's own generator.
            if not self._ranks.all_equal(self._ranks.on_each_host(lambda: self._fill(store))):
                raise UsageError(
                    "The hosts loaded different weights: give each the same model, made from the same seed"
                )
            self.loaded = True

    def _fill(self, store: Store) -> str | None:
        """With several hosts, gives a checksum: each loads its own copy, and nothing later would align them."""
        self._source.load(store, self._blueprint.device)
        if self._blueprint.adapters:
            self._blueprint.adapters.initialize(store, self._args.seed)
        return xxhash.xxh3_64_hexdigest(store.weight_arena.bytes.numpy().data) if self._ranks.hosts > 1 else None

    def export(self, folder: Path, merge: bool = False) -> ExportRecord:
        adapters = self._blueprint.adapters
        if adapters and not merge:
            return self._source.export_adapters(self.store, folder, adapters)
        return self._source.export(self.store, folder, self._data.stop_token_ids, adapters)

    def fill_checkpoint(self, folder: Path) -> ExportRecord:
        if self._stepper.reference:
            self._stepper.reference.save(folder)
        return self.export(folder)

    def complete_reference(self, *sets: Any) -> None:
        def score(rows: Iterable[Row]) -> Iterator[Any]:
            if self.trained:
                raise UsageError(
                    "These pairs have no reference log-probabilities, and training has replaced the original model: "
                    "give them to the Trainer as eval_dataset, or evaluate them once before train()"
                )
            self.load()
            return self._stepper.log_probabilities(rows)

        for rows in sets:
            if self._stepper.reference and rows is not None:
                self._stepper.reference.complete(
                    rows, score, quiet=bool(self._args.disable_tqdm) or not self._ranks.is_main
                )

    def check_space(self, output: OutputDir, saves: int) -> None:
        layout, adapters = self._blueprint.layout, self._blueprint.adapters
        scratch_bytes = self._stepper.scratch_bytes(output.path)
        if adapters:
            reloaded_bytes = sum(
                layout.entries[name].spec.size_bytes for name in self._source.reloaded(layout, adapters)
            )
            merged_bytes = self._export_bytes * self._args.lora_merge
            output.check_space(adapters.size_bytes, layout, saves, reloaded_bytes, merged_bytes + scratch_bytes)
        else:
            output.check_space(self._export_bytes, layout, saves, self._source.verbatim_bytes(layout), scratch_bytes)
