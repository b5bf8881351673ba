"""Several ranks compute what one computes on the same global batch."""

import functools
from dataclasses import replace

import pytest

from tests.dp.cases import ROUTES, Case, assert_close, assert_identical, reference, train_all

# Every size meets every pair of routes, and every pair of routes each kind of step.
KINDS = [Case(), Case(waves="stored"), Case("llava"), Case("llava", waves="held")]
PARITY = {
    (size, hosts): [replace(KINDS[(shift + index) % 4], routes=routes) for index, routes in enumerate(ROUTES)]
    for shift, (size, hosts) in enumerate([(2, 1), (3, 1), (4, 1), (4, 2)])
}
BF16 = (("bf16", True),)
STEADY = [Case(routes=routes, steps=3, waves="stored", settings=BF16) for routes in (ROUTES[1], ROUTES[2])]
DELAYED = [replace(case, delays=True) for case in STEADY]
DROPOUT = Case(steps=4, dropout=0.2)
COUNTED = Case(routes=("sharded", "gpu"), steps=2)
LORA = (("use_peft", True), ("lora_r", 4), ("lora_target_modules", "all-linear"), ("max_grad_norm", 0.01))
COMPACT = (*BF16, ("optim", "adamw_8bit"), ("offload", (("master_weights", False),)))
OTHER_MODES = {
    "lora": (Case(routes=("sharded", "host"), steps=3, dropout=0.1, settings=LORA), 1e-5),
    "dpo": (Case(routes=("sharded", "gpu"), steps=3, settings=(("stage", "dpo"),)), 1e-4),
}
ON_TWO_HOSTS = Case(routes=("sharded", "gpu"), steps=3, settings=COMPACT)
MORE = {
    (2, 1): [DROPOUT, COUNTED, *(case for case, _ in OTHER_MODES.values())],
    (3, 1): STEADY + DELAYED,
    (4, 1): [COUNTED],
    (4, 2): [ON_TWO_HOSTS],
}


@pytest.fixture(scope="module")
def results(forks):
    """For a group of ranks: each rank's results by case."""
    return functools.cache(lambda *key: forks.results(train_all, key[0], PARITY[key] + MORE[key], hosts=key[1]))


@pytest.mark.parametrize("index", range(4), ids=["-".join(routes) for routes in ROUTES])
@pytest.mark.parametrize(("size", "hosts"), PARITY)
def test_ten_steps_equal_one_rank(results, size, hosts, index):
    case = PARITY[size, hosts][index]
    first, *others = ranks = [rank[case] for rank in results(size, hosts)]
    assert min(reference(case).logged("grad_norm")) > 0.5, "clipping is active"
    assert_close(first, reference(case))
    for other in others:
        assert_identical(other, first)
        assert other.steps == first.steps
    assert others[-1].counts["steps without rows"] == 2
    if case.waves:
        assert max(rank.counts["most waves"] for rank in ranks) > 1
    if case.model_type == "llava":
        assert sum(rank.counts["steps with images"] for rank in ranks) == 5
        assert set(first.steps.values()) == {0, 5, 10}


@pytest.mark.parametrize("index", range(2))
def test_delays_change_no_bit(results, index):
    ranks = results(3, 1)
    assert_identical(ranks[0][DELAYED[index]], ranks[0][STEADY[index]])
    assert_close(ranks[0][STEADY[index]], reference(STEADY[index]), 1e-2)
    for lane in ("upload", "drain", "update", "round", "barrier", ("sum", "collective")[index]):
        assert all(rank[DELAYED[index]].counts[f"late {lane}"] for rank in ranks), lane


def test_dropout_follows_the_global_micro_batch(results):
    assert_close(results(2, 1)[0][DROPOUT], reference(DROPOUT))


@pytest.mark.parametrize("mode", OTHER_MODES)
def test_other_modes_equal_one_rank(results, mode):
    case, tolerance = OTHER_MODES[mode]
    result, expected = results(2, 1)[0][case], reference(case)
    assert_close(result, expected, tolerance)
    assert result.logged("rewards/chosen") == pytest.approx(expected.logged("rewards/chosen"), abs=1e-5)


def test_compact_state_rounds_alike_on_every_host(results):
    first, *_, last = (rank[ON_TWO_HOSTS] for rank in results(4, 2))
    assert_identical(last, first)
    # Only a few of a norm's weights move by a whole bf16 step, so one that rounds the other way is a large share.
    assert_close(first, reference(ON_TWO_HOSTS), 3e-3, pooled=lambda name: "norm" in name)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("lane", ["horizon-upload", "horizon-drain"])
def test_sharded_routes_move_no_more_than_one_rank(results, size, lane):
    alone, each = reference(COUNTED).counts[lane], [rank[COUNTED].counts[lane] for rank in results(size, 1)]
    assert 0.95 * alone < sum(each) <= alone
    assert max(each) < 1.2 * alone / size
