from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from transformers import TrainerControl

from benchmarks import compilations, timer


def test_the_timer_leaves_evaluations_out_and_stops_the_run(monkeypatch):
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=iter([10, 13, 50, 52]).__next__))
    steps, control = timer.StepTimer(2), TrainerControl()
    steps.on_train_begin()
    steps.on_step_end(None, None, control)
    assert not control.should_training_stop
    steps.on_evaluate()
    steps.on_step_end(None, None, control)
    assert (steps.step_seconds, steps.first_step_ended, control.should_training_stop) == ([3, 2], 13, True)


def test_frames_backward_graphs_and_recompilations_are_counted_on_any_thread():
    def added(work):
        before = compilations.count()
        with torch._inductor.config.patch(fx_graph_cache=False):
            work()
        return tuple(count - before[name] for name, count in compilations.count().items())

    product = torch.compile(lambda x: x @ x, fullgraph=True, dynamic=False)
    small, outputs = torch.ones(4, 4, requires_grad=True), []
    assert added(lambda: outputs.append(product(small))) == (1, 1)
    assert added(lambda: outputs[0].backward(torch.ones(4, 4))) == (0, 1)
    assert added(lambda: product(small).backward(torch.ones(4, 4))) == (0, 0)
    with ThreadPoolExecutor(1) as pool:
        assert added(lambda: pool.submit(product, torch.ones(8, 8)).result())[0] == 1


def test_only_the_first_two_steps_and_the_first_evaluation_may_compile():
    def late(*counts):
        events = [("step", 1), ("step", 2), ("step", 3), ("evaluation", 3), ("step", 4), ("evaluation", 4)]
        pairs = zip(events, counts, strict=True)
        return compilations.late(
            [{"after": after, "step": step, "frames": 1, "graphs": n} for (after, step), n in pairs]
        )

    assert late(2, 4, 4, 5, 5, 5) == 0
    assert late(2, 4, 5, 6, 6, 6) == 1
    assert late(2, 4, 4, 5, 6, 8) == 3
