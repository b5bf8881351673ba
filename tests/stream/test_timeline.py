import time

import pytest

from tests.engine_helpers import batch_of, rig_of, schedule_of, weight_of
from tests.helpers import random_rows, tiny_model

CLOCK_ERROR_SECONDS = 0.05


def test_each_step_has_its_own_spans_in_order_on_the_hosts_clock_and_none_of_a_failed_one(device):
    waves = [[batch_of(random_rows(2))]]
    with rig_of(tiny_model("qwen3"), device) as rig:
        rig.engine.streams.timeline.traces_work = True
        names = [site.name for site in rig.template.sites]
        schedule = schedule_of(rig, waves, ["recompute"])
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                rig.step(schedule, lambda *_: 1 / 0, train=True)
            started = time.perf_counter()
            result = rig.step(schedule, weight_of(waves), train=True)
            spans = sorted(result.spans, key=lambda span: span.start_seconds)
            ended = time.perf_counter()
            assert [s.label for s in spans if s.label.startswith("forward")] == [f"forward {name}" for name in names]
            assert sorted(s.label for s in spans if s.lane == "drain") == sorted(rig.template.units)
            assert all(started - CLOCK_ERROR_SECONDS < s.start_seconds <= s.end_seconds < ended for s in spans)
            assert rig.engine.streams.timeline.collect() == []
