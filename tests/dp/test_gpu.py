"""What one GPU can show: two ranks that share it over gloo, and each NCCL call in a group of one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from horizon.dp import joining, reduction, transport
from horizon.dp.group import Group
from tests.dp.cases import ROUTES, Case, assert_close, assert_identical, reference, train, train_all

pytestmark = pytest.mark.gpu

ON_GPU = (("use_cpu", False), ("full_determinism", True), ("offload", (("gpu_memory", "2GiB"),)))
KINDS = [Case(), Case("llava", waves="held"), Case(waves="stored"), Case(waves="stored")]
CASES = [replace(kind, routes=routes, settings=ON_GPU) for kind, routes in zip(KINDS, ROUTES, strict=True)]
STEADY = Case(routes=("sharded", "gpu"), steps=3, waves="stored", settings=(*ON_GPU, ("bf16", True)))


@pytest.fixture(scope="module")
def runs(forks):
    """Both at once, since most of their time goes into starting."""
    with ThreadPoolExecutor() as pool:
        pair = pool.submit(forks.results, train_all, 2, [*CASES, STEADY, replace(STEADY, delays=True)], fresh=True)
        yield pair, pool.submit(forks.results, over_nccl, 1, CASES[2], fresh=True)


def test_two_ranks_on_one_gpu_equal_one_rank(runs):
    first, second = runs[0].result()
    for case in CASES:
        # Against the CPU's fp32, from which a GPU's kernels differ a little, and its convolutions (TF32) more.
        assert_close(first[case], reference(replace(case, settings=())), 1e-3)
        assert_identical(second[case], first[case])
    assert_identical(first[replace(STEADY, delays=True)], first[STEADY])


def over_nccl(case):
    """One rank takes the routes of several, and a second group of one stands for the other hosts."""
    calls = set()

    def noted(name, call):
        def method(self, tensor, *more):
            calls.update([name] if self._nccl and tensor.is_cuda else [])
            return call(self, tensor, *more)

        return method

    def with_hosts(self, world, *arguments, build=reduction.DeviceReducer.__init__):
        build(self, world, *arguments)
        self._hosts = reduction.connected(world, "hosts", world.across_hosts, self._staging.device)

    def sharded(self, *arguments, build=transport.CollectiveTransport.__init__):
        build(self, *arguments)
        self._devices = self._reducer._devices

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "launched", lambda: True)
        patch.setattr(reduction.DeviceReducer, "__init__", with_hosts)
        patch.setattr(transport.CollectiveTransport, "__init__", sharded)
        for name in ("all_gather", "reduce_scatter", "all_reduce"):
            patch.setattr(Group, name, noted(name, getattr(Group, name)))
        return train(case), calls


def test_nccl_calls_in_a_group_of_one(runs):
    [(result, calls)] = runs[1].result()
    assert calls == {"all_gather", "reduce_scatter", "all_reduce"}
    assert_close(result, reference(replace(CASES[2], settings=())), 1e-3)
