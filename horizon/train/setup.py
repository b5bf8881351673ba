"""All that a trainer checks and decides before any weight loads."""

import functools
import logging

from horizon.checkpoint.source import Source
from horizon.data import Data, Loader, Rows, RowStream
from horizon.data.batch import LONG_ROW_TOKENS, Batch
from horizon.dp import Ranks
from horizon.generate.text import Text
from horizon.model.blueprint import Blueprint
from horizon.model.traits import rescales_by_length
from horizon.objectives import Objective
from horizon.plan.gpu_state import log_gpu_state
from horizon.plan.probe import measure_hardware
from horizon.plan.run_plan import RunPlan
from horizon.plan.sizing import batching_of, expected_steps, workload_for, workload_of
from horizon.stream.schedule import Schedule
from horizon.train.batcher import Batcher
from horizon.train.start_line import log_start_line
from horizon.train.teacher import Teacher
from horizon.verify.gate import check_before_training, check_packing_collator, is_tested, may_run_flat

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 16384
"""A graph of dynamic length that is compiled for this many is as good for more."""


class Setup:
    """A trainer's parts that hold no weights. Constructing it refuses a model that is not exact or does not fit."""

    def __init__(
        self,
        source: Source,
        blueprint: Blueprint,
        data: Data,
        objective: Objective,
        ranks: Ranks,
        teacher: Source | None = None,
    ) -> None:
        self.source, self.blueprint, self.data, self.objective, self.ranks = source, blueprint, data, objective, ranks
        self.args = args = blueprint.args
        config, images = blueprint.config, data.has_images
        check_before_training(config, args, images=images, frozen=source.frozen)
        self.teacher: Teacher | None = None
        if teacher and blueprint.teacher:
            self.teacher = Teacher(teacher, blueprint.teacher, source, data, ranks)
        # These two checks take seconds, so each runs only if some rows need it, and then once.
        self._may_run_flat = functools.cache(lambda: ranks.on_main(lambda: may_run_flat(config, args, images=images)))
        self._check_collator = functools.cache(lambda: check_packing_collator(config, args))
        self.batcher = self.batcher_for(rows := data.planned, train=True)
        if rows is None:
            workload = workload_for(args, data.longest, 1, kept=False)
        else:
            workload = workload_of(args, self.batcher.batching, rows, args.per_device_train_batch_size)
        hardware = ranks.hardware(lambda: measure_hardware(blueprint), blueprint.layout, blueprint.device)
        self.plan = plan = RunPlan(blueprint, hardware, workload)
        if rows is not None:
            plan.choose_kernels(expected_steps(args, rows, workload, ranks.size))
        log_start_line(blueprint, compiled=plan.planner.fused, flat=self.batcher.batching.flat)
        if data.train is not None:
            log_gpu_state(plan.planner, plan.current, workload)
        self.routes = ranks.choose_routes(plan.planner, plan.current, workload)
        if plan.current.disk_state_bytes:
            logger.info("%.3g GiB of optimizer state goes to the disk.", plan.current.disk_state_bytes / 2**30)
        source.read_small_files()
        self.text = Text(source, blueprint, data.stop_token_ids)
        # Last, since it reads the weights' headers, which for a model on the Hub means downloading them.
        self.export_bytes = source.export_bytes(blueprint.layout)
        if self.teacher:
            self.teacher.source.export_bytes(self.teacher.blueprint.layout)  # It checks the headers.

    def batcher_for(self, rows: Rows | RowStream | None, *, train: bool) -> Batcher:
        """Without `rows`, for any."""
        tested = is_tested(self.blueprint.config, self.args)
        may_be_flat = self._may_run_flat if rows is not None or not train else lambda: False
        batching = batching_of(self.blueprint, self.data, rows, may_be_flat, train=train, tested=tested)
        return Batcher(batching, self.ranks, self._check_collator)

    def sample_schedule(self) -> Schedule | None:
        """Batches of every form that training needs a compiled graph for. With None, the first steps compile them."""
        rows, batching, plan = self.data.planned, self.batcher.batching, self.plan
        if self.blueprint.fused and not plan.planner.fused:
            logger.info("The run is too short to repay compiling. torch_compile: true compiles its kernels anyway.")
        # A user's collator may have side effects, and images and very long rows are slow to run.
        unsuited = self.data.collator is not None or self.data.has_images or plan.workload.row_tokens >= LONG_ROW_TOKENS
        # A dynamic rope remembers the longest row that it has seen.
        if rows is None or unsuited or rescales_by_length(self.blueprint.config) or not plan.planner.fused:
            return None
        logger.info("Compiling the kernels. Later runs find them in torch's cache.")
        limit = min(plan.current.batch_tokens, _SAMPLE_TOKENS if batching.common_length is None else 1 << 62)
        forms: dict[object, Batch] = {}
        # Two steps, since parts that the compiler cannot be told about go dynamic only when it sees a second size.
        for number, step in enumerate(Loader.sample(rows, self.args, 2)):
            for batch in batching.batches(batching.groups(step), limit):
                shape = batch.labels.shape
                forms.setdefault((number, batch.flat, shape[0] == 1) if batch.shape_varies else shape, batch)
        return plan.sample_schedule(list(forms.values()))
