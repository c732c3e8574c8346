from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from steadyrl.tasks.order import Cursor, TaskOrder


def steps(tasks, per_step, count, shuffle=True, seed=0):
    cursor, taken = Cursor(), []
    for _ in range(count):
        positions, cursor = TaskOrder(tasks, shuffle, seed).take(cursor, per_step)  # the cursor alone carries on
        taken.append(positions)
    return taken


@given(tasks=st.integers(1, 12), per_step=st.integers(1, 12), seed=st.integers(0, 99), shuffle=st.booleans())
def test_steps_hold_distinct_tasks_and_each_epoch_holds_every_task(tasks, per_step, seed, shuffle):
    per_step = min(per_step, tasks)
    taken = steps(tasks, per_step, 3 * tasks, shuffle, seed)
    assert all(len(set(step)) == per_step for step in taken)
    stream = [position for step in taken for position in step]
    for start in range(0, len(stream), tasks):
        assert Counter(stream[start : start + tasks]) == Counter(range(tasks))


def test_the_order_is_the_files_unless_shuffled():
    assert steps(3, 2, 3, shuffle=False) == [[0, 1], [2, 0], [1, 2]]
    first, second = steps(20, 20, 2)
    assert first != second != steps(20, 20, 2, seed=1)[1]


def test_a_task_that_is_always_kept_does_not_pile_up():
    order, cursor = TaskOrder(3, True, 0), Cursor()
    for _ in range(100):
        positions, cursor = order.take(cursor, 1, held={0})
        assert positions != [0]
    assert cursor.waiting == (0,)
