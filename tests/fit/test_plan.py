"""The plan, from sizes alone."""

from dataclasses import replace

import pytest

import support
from mpsfix.features.fit import plan
from mpsfix.features.fit.plan import Sizes
from mpsfix.features.loss.report import UsageHistory

#: Ten layers keep 500 beside 1,000 of weights, and the start of the backward pass needs 100.
STEP = Sizes(ceiling=10_000, fixed=1000, layers=10, layer=50, layer_input=5, loss=80)


def test_it_needs_no_torch():
    support.python("""
        import sys
        from mpsfix.features.fit import plan

        assert plan.should_record(plan.Sizes(ceiling=10, fixed=5), live=5, generous_guess=5)
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize(("ceiling", "records"), [(2100, False), (2099, True)])
def test_what_is_not_recorded_takes_at_most_half_of_the_room(ceiling, records):
    assert plan.should_record(replace(STEP, ceiling=ceiling), live=1000, generous_guess=0) == records


def test_a_guess_stands_in_until_a_layer_is_measured():
    assert plan.should_record(replace(STEP, layer=None), live=1000, generous_guess=5000)
    assert not plan.should_record(STEP, live=1000, generous_guess=5000)


def test_the_last_step_tells_of_calls_that_are_still_to_come():
    assert plan.should_record(replace(STEP, last_step=5000), live=1000, generous_guess=0)


@pytest.mark.parametrize(("last_step", "records"), [(None, True), (500, False)])
def test_under_a_hard_limit_the_first_step_is_recorded_whole(last_step, records):
    assert plan.should_record(replace(STEP, has_hard_limit=True, last_step=last_step), 1000, 0) == records


def test_activations_may_grow_to_the_optimizers_peak():
    assert plan.most_live(STEP, coming=300, optimizer_peak=4000) == 9700
    assert plan.most_live(STEP, coming=300, optimizer_peak=12_000) == 11_700


def test_nothing_is_recomputed_where_the_weights_are_the_trouble():
    heavy = replace(STEP, fixed=50_000)
    assert plan.most_live(heavy, 300, 0) is None and not plan.should_record(heavy, 50_000, 0)
    assert plan.most_live(replace(heavy, waiting=5000), 300, 0) == 9700


def test_the_least_that_activations_need():
    assert plan.least_activations(STEP) == 10 * 5 + 50 + 100
    assert plan.least_activations(replace(STEP, can_recompute=False)) == 500


def test_a_habit_is_expected_once_and_then_observed_anew():
    habit = UsageHistory(reads=True)
    assert [habit.begin_call().reads for _ in range(2)] == [True, False]


def test_deferred_logits_are_tried_ever_less_often_where_they_cost_double():
    habit, tried = UsageHistory(), []
    for call in range(60):
        if not habit.begin_call().differentiates_both:
            tried.append(call)
            habit.differentiates_both = True
    assert tried == [0, 9, 26, 59]
