import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from biacnet_jax import Config, TrainConfig
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.training.optimizer import (
    BACKBONE,
    HEAD,
    compute_global_norm,
    create_optimizer,
    get_adam_states,
    get_layer_scales,
    replace_adam_states,
)
from biacnet_jax.training.schedule import Phase
from biacnet_jax.training.step_builder import TrainStepBuilder
from tests.helpers import make_model_config, make_model_metadata, make_random_weights


def apply_first_update(config, params, gradients):
    optimizer = create_optimizer(config, make_model_config())
    updates, opt_state = optimizer.update(
        gradients,
        optimizer.init(params),
        params,
        gradient_norm=compute_global_norm(gradients),
        learning_rate=config.learning_rate,
        layer_scales=get_layer_scales(config, make_model_config()),
    )
    return optax.apply_updates(params, updates), opt_state


@pytest.mark.parametrize(("decay_on", "bias_decay"), [("matrices", 0), ("all", 0.5)])
def test_first_update_applies_layer_decay_and_weight_decay(decay_on, bias_decay):
    """Adam's first update is the sign of the gradient."""
    config = TrainConfig(learning_rate=0.1, warmup=0, weight_decay=0.5, weight_decay_on=decay_on)
    expected = {
        "classifier.kernel": 1 - 0.1 * 1.5,
        "classifier.bias": 1 - 0.1 * (1 + bias_decay),
        "backbone.blocks.0.mlp.hidden.kernel": 1 - 0.1 * 0.8**2 * 1.5,
    }
    ones = dict.fromkeys(expected, jnp.ones(()))
    params, _ = apply_first_update(config, ones, ones)
    assert {name: float(x) for name, x in params.items()} == pytest.approx(expected, abs=1e-5)


def test_clipping_scales_gradients_to_global_norm():
    gradients = {
        "classifier.bias": jnp.array(30.0),
        "backbone.pos_embed": jnp.full((1, 2, 2), 20.0),
    }
    _, opt_state = apply_first_update(TrainConfig(), gradients, gradients)
    assert float(compute_global_norm(gradients)) == pytest.approx(50)
    assert float(get_adam_states(opt_state)[HEAD].mu["classifier.bias"]) == pytest.approx(0.1 * 0.6)


def test_replace_adam_states_inverts_get_adam_states():
    names = ("gate.bias", "backbone.norm.scale", "classifier.bias", "backbone.norm.bias")
    gradients = {name: jnp.float32(index + 1) for index, name in enumerate(names)}
    _, opt_state = apply_first_update(TrainConfig(), gradients, gradients)
    adam_states = dict(reversed(get_adam_states(opt_state).items()))
    assert replace_adam_states(opt_state, adam_states) == opt_state


def test_unfreezing_adds_zero_backbone_state_and_keeps_head_state():
    architecture = make_model_config()
    builder = TrainStepBuilder(resolve_config(Config()), make_model_metadata(architecture))
    state = builder.create_state(make_random_weights(architecture), Phase(64, is_frozen=True))
    assert list(get_adam_states(state.opt_state)) == [HEAD]

    state = state._replace(opt_state=jax.tree.map(lambda x: np.asarray(x) + 1, state.opt_state))
    state = builder.unfreeze_backbone_if_due(state, Phase(64, is_frozen=False))
    for group, expected in ((HEAD, 1), (BACKBONE, 0)):
        leaves = jax.tree.leaves(get_adam_states(state.opt_state)[group])
        assert len(leaves) > 1 and all(np.all(np.asarray(leaf) == expected) for leaf in leaves)
