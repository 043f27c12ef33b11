"""Priorities in the scheduler: the queue's order, preemption and ageing."""

import pytest

from shoal.engine.request_queue import AGEING_SECONDS, AGEING_STARTS
from shoal.kvstore.pool import StaticPool
from tests.engine.test_scheduler import Simulation, expected_tokens, steps_to_finish

# Short of rows, and short of pages.
CROWDED = pytest.mark.parametrize(("pages", "max_sequences"), [(999, 2), (8, 9)])


def test_the_most_urgent_prompt_goes_first_however_long_it_is():
    simulation = Simulation(pages=99, page_size=4, max_sequences=1)
    for length, priority in [(2, 7), (30, -(10**12)), (9, 0), (3, 0)]:
        simulation.add([length] * length, priority=priority)
    assert [chunk.request_id for _ in range(4) for chunk in simulation.step()] == list("1320")


def test_an_urgent_prompt_takes_the_budget_from_one_that_has_begun():
    simulation = Simulation(pages=99, page_size=4, step_tokens=8)
    simulation.add([2] * 24)
    simulation.step()
    assert steps_to_finish(simulation, simulation.add([3] * 80, priority=-1)) == 10


@CROWDED
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_least_urgent_sequence_makes_room_and_still_gets_its_answer(
    pages, max_sequences, overlaps
):
    simulation = Simulation(pages, page_size=4, max_sequences=max_sequences, overlaps=overlaps)
    last = simulation.add([2] * 9, 7, priority=9)
    simulation.step()
    usual = simulation.add([3] * 9, 7)
    simulation.step()
    urgent = simulation.add([4] * 13, 3, priority=-1)
    assert {chunk.request_id for chunk in simulation.step()} == {"1", "2"}
    simulation.drain()
    assert all(each.tokens == expected_tokens(each.request) for each in (last, usual, urgent))


@CROWDED
def test_no_sequence_is_preempted_for_one_as_urgent(pages, max_sequences):
    simulation = Simulation(pages, page_size=4, max_sequences=max_sequences)
    for first in (2, 3):
        simulation.add([first] * 9, 7, priority=-1)
    simulation.step()
    simulation.add([4] * 13, 3, priority=-1)
    simulation.add([5], 3)
    simulation.drain()
    assert simulation.scheduler.stats().preemptions == 0


def test_when_pages_run_out_the_least_urgent_is_preempted_though_it_is_the_oldest():
    simulation = Simulation(pages=4, page_size=4)
    simulation.add([2] * 7, 8, priority=1)
    simulation.step()
    assert steps_to_finish(simulation, simulation.add([3] * 7, 8)) == 8


def test_a_static_cache_preempts_nothing():
    simulation = Simulation(pages=9, page_size=4, max_sequences=1, pool=StaticPool)
    simulation.add([2], 5, priority=1)
    simulation.step()
    assert steps_to_finish(simulation, simulation.add([3])) == 5


@pytest.mark.parametrize("has_waited", [False, True])
def test_a_backlog_that_has_waited_gets_a_share_beside_endless_urgent_requests(has_waited):
    simulation = Simulation(pages=99, page_size=4, max_sequences=1)
    backlog = [simulation.add([2] * 5, priority=10**15) for _ in range(20)]
    for sequence in backlog:
        sequence.arrived += -AGEING_SECONDS if has_waited else 999
    for number in range(3 * (AGEING_STARTS + 2)):
        simulation.add([100 + number] * 5)
        simulation.step()
    done = [each.request.id for each in backlog if each.request.id in simulation.finished]
    assert done == (["0", "1", "2"] if has_waited else [])


def test_ageing_also_frees_a_prompt_that_has_begun():
    simulation = Simulation(pages=99, page_size=4, step_tokens=8)
    begun = simulation.add([2] * 24, priority=1)
    begun.arrived -= AGEING_SECONDS
    for number in range(40):
        simulation.step()
        simulation.add([100 + number] * 8)
    assert begun.request.id in simulation.finished
