"""A process keeps a stage's build sides while that stage's tasks run, whichever other stages run beside it."""

from cascade_dagster.operators.cache import RunState

SPARE_BYTES = 10


def was_read(state, stage, size=100):
    return state.load(f"build side of {stage}", object, size, stage)[1]


def test_interleaved_stages_each_load_their_build_side_once():
    state = RunState("run")
    with state.running_task([1], SPARE_BYTES):
        assert was_read(state, 1)
        with state.running_task([2], SPARE_BYTES):
            assert was_read(state, 2)
            assert not was_read(state, 1)
        with state.running_task([2], SPARE_BYTES):
            assert not was_read(state, 2)


def test_a_new_task_evicts_what_no_running_task_has_reserved_unless_it_is_small():
    state = RunState("run")
    with state.running_task([1], SPARE_BYTES), state.running_task([2], SPARE_BYTES):
        assert was_read(state, 1)
        assert was_read(state, 2, size=SPARE_BYTES)
    with state.running_task([3], SPARE_BYTES):
        assert was_read(state, 1)
        assert not was_read(state, 2)
