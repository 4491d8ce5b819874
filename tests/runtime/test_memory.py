import jax
import jax.numpy as jnp
import numpy as np
import pytest

from biacnet_jax.runtime import memory


@pytest.fixture(scope="module")
def compiled():
    return jax.jit(lambda x: jnp.sort(x @ x.T).sum(0)).lower(np.ones((64, 2), np.float32)).compile()


def test_a_program_above_the_memory_limit_raises(compiled, monkeypatch):
    memory.check_memory_limit(compiled)
    monkeypatch.setattr(memory, "_get_memory_limit", lambda: 64 * 64 * 4)
    with pytest.raises(MemoryError, match="a step needs"):
        memory.check_memory_limit(compiled)


@pytest.mark.skipif(memory._glibc is None, reason="needs glibc")
def test_heap_trimming_preserves_the_result(compiled, monkeypatch):
    monkeypatch.setattr(memory, "_is_memory_retained", True)
    assert memory.wrap_with_heap_trimming(compiled) is compiled
    monkeypatch.setattr(memory, "_MIN_TRIMMED_BUFFER_BYTES", 1)
    wrapped, values = memory.wrap_with_heap_trimming(compiled), np.eye(64, 2, dtype=np.float32)
    assert wrapped is not compiled
    for _ in range(2):
        np.testing.assert_array_equal(wrapped(values), compiled(values))
