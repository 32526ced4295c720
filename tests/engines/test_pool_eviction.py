import pytest
import toy_backend

from pytest_llmperf.backends import InputError, ModelSpec


@pytest.fixture
def load(install_backends, pool, monkeypatch):
    """Onto a GPU with room for 100. A model takes 40 unless it says otherwise."""
    install_backends(toy="toy_backend:ENTRY")
    monkeypatch.setitem(toy_backend.gpu, "free", 100)
    return lambda name, **options: pool.load(ModelSpec(name, "toy", options=options))


def loaded(*slots):
    return [slot.engine is not None for slot in slots]


def test_model_loads_once(load, said):
    assert load("a") is load("a")
    assert [message.split()[0] for message in said] == ["loading", "loaded"]


def test_least_recently_used_is_evicted_and_reloads_when_used(load, pool, said):
    a, b = load("a"), load("b")
    pool.engine(a)
    c = load("c")
    assert loaded(a, b, c) == [True, False, True]
    assert "unloading b to free GPU memory" in said
    pool.engine(b)
    assert loaded(a, b, c) == [False, True, True]


def test_large_model_evicts_several(load):
    assert loaded(load("a"), load("b"), load("c", size=90)) == [False, False, True]


def test_wrapped_model_and_model_on_the_cpu_stay(load, pool):
    wrapped, on_cpu, a = pool.wrap(toy_backend.Counter(), None), load("host", on_gpu=0), load("a")
    with pytest.raises(RuntimeError, match="out of memory"):
        load("huge", size=90)
    assert loaded(wrapped, on_cpu, a) == [True, True, False]


def test_silent_offload_is_loaded_again_with_the_gpu_to_itself(load, pool):
    a, b = load("a"), load("b", size=80, offload=True)
    assert loaded(a, b) == [False, True]
    assert pool.engine(b).describe().gpu_share == 1


def test_offload_that_was_asked_for_costs_the_others_one_eviction(load, pool, said):
    a, split = load("a"), load("split", on_gpu=10)
    assert any("on cuda:0 (25%) and cpu (75%)" in message for message in said)
    pool.engine(a)
    pool.unload(split)
    pool.engine(split)
    assert loaded(a, split) == [True, True]


def test_make_room_evicts_one_at_a_time_and_spares_the_model_in_use(load, pool):
    a, b, c = (load(name, size=30) for name in "abc")
    error = RuntimeError("generation failed")
    error.__cause__ = MemoryError()
    assert pool.make_room(error, keep=a)
    assert loaded(a, b, c) == [True, False, True]
    assert [pool.make_room(error, keep=a) for _ in range(2)] == [True, False]
    assert loaded(a, b, c) == [True, False, False]


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt(), InputError("'out of memory' was not found")])
def test_other_errors_evict_nothing(load, pool, error):
    a = load("a")
    assert not pool.make_room(error, keep=None)
    assert loaded(a) == [True]


def test_unloaded_wrapped_model_cannot_come_back(load, pool):
    slot = pool.wrap(toy_backend.Counter(), None)
    pool.unload(slot)
    with pytest.raises(InputError, match=r"wrap\(\) on it again"):
        pool.engine(slot)
