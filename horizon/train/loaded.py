"""The parts of a trainer that hold its weights."""

import logging
from collections.abc import Sequence
from pathlib import Path

import xxhash

from horizon.checkpoint import Checkpoint
from horizon.dp import Placement
from horizon.errors import UsageError
from horizon.generate import Reply, Sampling
from horizon.generate.generator import Generator
from horizon.store import Store
from horizon.store.files import ExportRecord
from horizon.stream.model import StreamedModel
from horizon.stream.schedule import Schedule
from horizon.train.setup import Setup

logger = logging.getLogger(__name__)


class LoadedModel:
    """A streamed model with its optimizer, filled from the source or a checkpoint. All ranks construct it together."""

    def __init__(self, setup: Setup, checkpoint: Checkpoint | None = None, sample: Schedule | None = None) -> None:
        self._setup, blueprint, ranks, plan = setup, setup.blueprint, setup.ranks, setup.plan.current
        placement = Placement(
            plan.gradients, plan.updates_on_device, plan.disk_state_bytes, setup.args.offload.disk_path
        )
        store_bytes = setup.plan.planner.storage.host_bytes(plan.gradients, plan.disk_state_bytes)
        logger.info("Loading the weights into %.1f GiB of host memory.", store_bytes / 2**30)
        self.model = model = StreamedModel(
            blueprint,
            lambda: ranks.new_store(blueprint.layout, blueprint.device, placement),
            lambda streams: ranks.new_transport(streams, placement, setup.routes),
            sample,
        )
        self.optimizer = ranks.new_optimizer(model.store, blueprint.device, placement, setup.args.seed)
        model.engine.update = self.optimizer
        self.generator = Generator(model, setup.plan.planner.hardware, ranks)
        self.trained = False
        """Whether a run has begun on it, so that it may no longer hold the original model."""
        self.checkpoint: Checkpoint | None = None
        """The one that it was last restored from, which is older than the one asked for if that proved damaged."""
        try:
            # A LoRA checkpoint leaves out the frozen base.
            if (not checkpoint or blueprint.adapters) and not ranks.all_equal(ranks.on_each_host(self._load_source)):
                raise UsageError(
                    "The hosts loaded different weights: give each the same model, made from the same seed"
                )
            if checkpoint:
                self.restore(checkpoint)
            model.finish_compiling()
        except BaseException:
            self.close()
            raise

    @property
    def store(self) -> Store:
        """With every queued update applied."""
        self.optimizer.wait()
        return self.model.store

    def restore(self, found: Checkpoint) -> None:
        store = self.store
        path, store.steps = self._setup.ranks.on_each_host(lambda: (found.restore(store).path, store.steps))
        self.checkpoint = found if path == found.path else Checkpoint(path)

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: Sequence[int]) -> list[Reply]:
        """Replies from the current weights. Every rank passes all the prompts, and gets all the replies."""
        self.optimizer.wait()
        return self.generator.generate(prompts, sampling, seed, self._setup.plan.current.budget_bytes)

    def export(self, folder: Path, *, merge: bool) -> ExportRecord:
        """Write the model in its source's form, or only its adapters unless they are to `merge`."""
        source, adapters = self._setup.source, self._setup.blueprint.adapters
        if adapters and not merge:
            return source.export_adapters(self.model.store, folder, adapters, self._setup.data.stop_token_ids)
        return source.export(self.model.store, folder, self._setup.data.stop_token_ids, adapters)

    def close(self) -> None:
        self.optimizer.close()
        self.model.close()

    def _load_source(self) -> str | None:
        """With several hosts, gives a checksum: each loads its own copy, and nothing later would align them."""
        self.model.load(self._setup.source)
        weights = self.store.weight_arena.bytes.numpy().data
        return xxhash.xxh3_64_hexdigest(weights) if self._setup.ranks.hosts > 1 else None
