"""A second streamed model that only runs forward, such as a teacher or the reference of a KL penalty."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from horizon.checkpoint.source import Source
from horizon.dp import Placement, Ranks
from horizon.model.blueprint import FrozenBlueprint
from horizon.stream.model import StreamedModel
from horizon.stream.transport import Transport


def load_frozen(blueprint: FrozenBlueprint, source: Source, ranks: Ranks) -> StreamedModel:
    """All ranks call this together, and those of a host share the store. The caller closes the model."""
    model = StreamedModel(
        blueprint,
        lambda: ranks.new_store(blueprint.layout, blueprint.device, Placement()),
        lambda streams: _OwnUploads(ranks),
    )
    try:
        ranks.on_each_host(lambda: model.load(source))
    except BaseException:
        model.close()
        raise
    return model


class _OwnUploads(Transport):
    """Each rank uploads whole units. With no gradients to sum, the ranks agree only on whether memory ran out."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._ranks.gather(True)
            raise
        if any(self._ranks.gather(False)):
            raise torch.OutOfMemoryError("another rank ran out of device memory")
