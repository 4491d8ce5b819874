from biacnet_jax.models.flops import count_forward_flops
from tests.helpers import make_model_config


def test_flops_include_every_communication_step():
    one_step, three_steps = (count_forward_flops(make_model_config(steps=x)) for x in (1, 3))
    position_count, channels = 16, 32
    phi_multiply_adds = position_count * 2 * channels * (channels // 4)
    flops_per_step = 2 * 2 * phi_multiply_adds  # φ is applied to both streams.
    assert three_steps - one_step == 2 * flops_per_step
