import jax
import pytest

from biacnet_jax.runtime import devices
from biacnet_jax.runtime.tuning import bypass_unsafe_compilation_cache


@pytest.mark.parametrize(
    ("is_cpu", "device_count", "expected"), [(True, 1, True), (True, 2, False), (False, 2, True)]
)
def test_cache_is_bypassed_only_on_several_cpu_devices(is_cpu, device_count, expected, monkeypatch):
    monkeypatch.setattr(devices, "is_cpu", lambda: is_cpu)
    monkeypatch.setattr(jax, "device_count", lambda: device_count)
    with bypass_unsafe_compilation_cache():
        assert jax.config.jax_enable_compilation_cache == expected
    assert jax.config.jax_enable_compilation_cache
