"""The update queue: chunks of the store in the order that the next step needs them, taken by whichever core is free.

Note [Two passes]
Memory bandwidth limits the update, and forward needs only the weights. The first pass writes just those, moving 18
bytes a parameter instead of 26. The second works the same moments out again and writes them, behind backward. It reads
the gradient after the unit's upload has gone ahead, so the unit's next drain has to wait for it.
"""

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from torch import Tensor

from horizon.optim import device
from horizon.optim.adamw import Hyperparameters
from horizon.optim.chunks import Chunk, ChunkUpdater
from horizon.optim.ring import GradientRing
from horizon.store import Entry, Store, Unit, UnitCopy
from horizon.store.disk import DISK_THREADS
from horizon.store.layout import SPAN_ELEMENTS

CHUNK_ELEMENTS = SPAN_ELEMENTS
"""Small enough for every worker to share in one block, and large enough that Python's part is not felt."""

_Pass = tuple[int, bool]
"""A unit's index, and whether this is the pass that writes only its moments."""


class Updates:
    def __init__(self, store: Store, cores: int, seed: int = 0, ring: GradientRing | None = None) -> None:
        """`ring` fetches gradients that are held on the device."""
        self._store, self._cores = store, cores
        self._updater = ChunkUpdater(store, seed, ring)
        self.share: Container[tuple[Entry, int]] | None = None
        """If other ranks do the rest: the chunks to update, by tensor and first element."""
        self.two_passes = False
        """See Note [Two passes]. Only for one rank, whose own drains alone wait for the second."""
        self._pool = ThreadPoolExecutor(cores + DISK_THREADS, "horizon-update")
        self._lock = threading.Lock()
        self._chunks: deque[Chunk] = deque()
        self._disk_chunks: deque[Chunk] = deque()
        """These have threads of their own, so some read ahead and write behind while the cores compute."""
        self._chunks_left: Counter[_Pass] = Counter()
        self._done: dict[_Pass, Future[None]] = {}
        self._workers: list[Future[None]] = []
        self._new_weights: dict[Unit, Tensor] = {}
        self._started_seconds = 0.0
        self.finished_seconds: list[tuple[str, float, float]] = []
        """For the update in progress, or the last: each finished pass, from when the one before it ended to its end."""

    def submit(
        self,
        touched: set[str],
        gradient_norm: float,
        hyperparameters: Hyperparameters,
        held: Mapping[Unit, Tensor] | None = None,
        copies: Mapping[Unit, UnitCopy] | None = None,
    ) -> None:
        """Start updating the tensors in `touched` from their gradients, in the store or `held`, and return at once.

        The device works out the new weights of `copies`. See Note [Updating ahead].
        """
        self.wait()
        copies = copies or {}
        coefficients: dict[Entry, np.ndarray] = {}
        coefficients_at = functools.cache(functools.partial(hyperparameters.coefficients, gradient_norm))
        for entry in self._store.layout.trainable:
            if (name := entry.spec.name) in touched:
                self._store.steps[name] += 1
                # Without weight decay all tensors share one array, and so one kernel where the GPU updates them.
                decays = entry.spec.decays and hyperparameters.weight_decay > 0
                coefficients[entry] = coefficients_at(self._store.steps[name], decays)
        self._start(self._in_order(self._cut(coefficients, held), [unit.index for unit in copies]))
        self._new_weights = {unit: device.new_weights(unit, copy, coefficients) for unit, copy in copies.items()}

    def update_of(self, unit: Unit) -> Future[None] | None:
        """Resolves once the unit's weights in the store are current, or raises what stopped the update."""
        return self._done.get((unit.index, False))

    def last_pass_of(self, unit: Unit) -> Future[None] | None:
        """Resolves once its state is current too, and its gradient has been read for the last time."""
        return self._done.get((unit.index, True)) or self.update_of(unit)

    def take_weights(self, unit: Unit) -> Tensor | None:
        """The unit's new weights, if the device has them already."""
        return self._new_weights.pop(unit, None)

    def wait(self) -> None:
        """Return once the whole store is current. The caller may then change it, so no copy of it is kept."""
        self._new_weights = {}
        for worker in self._workers:
            worker.result()

    def spoil(self, error: BaseException) -> None:
        """The store is wrong from here on, so whoever waits for it gets `error`."""
        wait(self._workers)
        failed: Future[None] = Future()
        failed.set_exception(error)
        self._workers, self._done = [failed], {(unit.index, False): failed for unit in self._store.layout.units}

    def close(self) -> None:
        """Give up what has not begun. The store is then of no use."""
        self._fail(RuntimeError("the update was abandoned"))
        self._new_weights = {}
        self._pool.shutdown()

    def _cut(self, coefficients: Mapping[Entry, np.ndarray], held: Mapping[Unit, Tensor] | None) -> list[Chunk]:
        units = self._store.layout.units
        return [
            Chunk(entry, slice(start, start + CHUNK_ELEMENTS), values, held[units[entry.unit_index]] if held else None)
            for entry, values in coefficients.items()
            for start in range(0, entry.spec.numel, CHUNK_ELEMENTS)
            if self.share is None or (entry, start) in self.share
        ]

    def _in_order(self, chunks: list[Chunk], ahead: list[int]) -> list[Chunk]:
        """First what forward needs, then what backward does. `ahead` has units in the order they are needed again."""
        forward, moments = [], []
        later: dict[int, list[Chunk]] = {index: [] for index in ahead}
        for chunk in chunks:
            if chunk.entry.unit_index in later:
                later[chunk.entry.unit_index].append(chunk)
            elif self.two_passes and self._updater.can_take_two_passes(chunk):
                forward.append(chunk.only("weights"))
                moments.append(chunk.only("moments"))
            else:
                forward.append(chunk)
        # The first is the embedding, which a tied head reads before backward begins.
        embedding, *blocks = later.values() or [[]]
        # Backward drains the one kind and uploads the other's state all along its way, so they are spread evenly.
        kinds = moments[::-1], [chunk for block in blocks for chunk in block]
        placed = [(index / len(kind), chunk) for kind in kinds for index, chunk in enumerate(kind)]
        return [*forward, *embedding, *(chunk for _, chunk in sorted(placed, key=lambda pair: pair[0]))]

    def _start(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            (self._disk_chunks if self._updater.on_disk(chunk) else self._chunks).append(chunk)
        self._chunks_left = Counter(map(_pass_of, chunks))
        self._done = {key: Future() for key in self._chunks_left}
        self._started_seconds, self.finished_seconds = time.perf_counter(), []
        queues = [self._disk_chunks] * min(DISK_THREADS, len(self._disk_chunks)) + [self._chunks] * self._cores
        self._workers = [self._pool.submit(self._work, queue) for queue in queues]

    def _work(self, chunks: deque[Chunk]) -> None:
        try:
            while chunk := self._take(chunks):
                if chunk.part == "moments":
                    self._done[chunk.entry.unit_index, False].result()
                with self._updater.updated(chunk):
                    self._finish(_pass_of(chunk))
        except BaseException as error:
            self._fail(error)
            raise

    def _take(self, chunks: deque[Chunk]) -> Chunk | None:
        with self._lock:
            return chunks.popleft() if chunks else None

    def _finish(self, key: _Pass) -> None:
        with self._lock:
            self._chunks_left[key] -= 1
            if not self._chunks_left[key] and not self._done[key].done():
                name = self._store.layout.units[key[0]].name + " moments" * key[1]
                start_seconds = self.finished_seconds[-1][2] if self.finished_seconds else self._started_seconds
                self.finished_seconds.append((name, start_seconds, time.perf_counter()))
                self._done[key].set_result(None)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._chunks.clear()
            self._disk_chunks.clear()
            for done in self._done.values():
                if not done.done():
                    done.set_exception(error)


def _pass_of(chunk: Chunk) -> _Pass:
    return chunk.entry.unit_index, chunk.part == "moments"
