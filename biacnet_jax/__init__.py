"""BIAC-Net, a medical image classifier, in JAX and Flax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from biacnet_jax.config import AugmentConfig as AugmentConfig
    from biacnet_jax.config import Config as Config
    from biacnet_jax.config import DataConfig as DataConfig
    from biacnet_jax.config import ExplainConfig as ExplainConfig
    from biacnet_jax.config import ModelConfig as ModelConfig
    from biacnet_jax.config import TrainConfig as TrainConfig
    from biacnet_jax.config import load_config as load_config
    from biacnet_jax.data.audit.check import check as check
    from biacnet_jax.errors import UserError as UserError
    from biacnet_jax.experiments.compare import compare as compare
    from biacnet_jax.experiments.study import ablation as ablation
    from biacnet_jax.experiments.study import crossval as crossval
    from biacnet_jax.inference.classifier import Classifier as Classifier
    from biacnet_jax.inference.classifier import load as load
    from biacnet_jax.inference.embed import embed as embed
    from biacnet_jax.inference.evaluate import evaluate as evaluate
    from biacnet_jax.inference.explain import explain as explain
    from biacnet_jax.inference.predict import predict as predict
    from biacnet_jax.interop.convert import convert as convert
    from biacnet_jax.interop.export import export as export
    from biacnet_jax.models import Backbone as Backbone
    from biacnet_jax.models import BackboneConfig as BackboneConfig
    from biacnet_jax.models import BIACNet as BIACNet
    from biacnet_jax.models import ComputeOptions as ComputeOptions
    from biacnet_jax.models import StagedBackbone as StagedBackbone
    from biacnet_jax.models import list_backbones as list_backbones
    from biacnet_jax.models import register_backbone as register_backbone
    from biacnet_jax.models import unregister_backbone as unregister_backbone
    from biacnet_jax.runtime.tuning import configure_runtime as configure_runtime
    from biacnet_jax.training.train import train as train

# Not read from the package metadata, which is stale in an editable install after a `git pull`.
__version__ = "0.6.0"

# Imported on first use, so that `biacnet --help` does not wait for JAX.
_MODULES = {
    "AugmentConfig": "config",
    "BIACNet": "models",
    "Backbone": "models",
    "BackboneConfig": "models",
    "Classifier": "inference.classifier",
    "ComputeOptions": "models",
    "Config": "config",
    "DataConfig": "config",
    "ExplainConfig": "config",
    "ModelConfig": "config",
    "StagedBackbone": "models",
    "TrainConfig": "config",
    "UserError": "errors",
    "ablation": "experiments.study",
    "check": "data.audit.check",
    "compare": "experiments.compare",
    "configure_runtime": "runtime.tuning",
    "convert": "interop.convert",
    "crossval": "experiments.study",
    "embed": "inference.embed",
    "evaluate": "inference.evaluate",
    "explain": "inference.explain",
    "export": "interop.export",
    "list_backbones": "models",
    "load": "inference.classifier",
    "load_config": "config",
    "predict": "inference.predict",
    "register_backbone": "models",
    "train": "training.train",
    "unregister_backbone": "models",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from biacnet_jax.utils.console import preserve_root_logger

    with preserve_root_logger():  # Orbax logs while it is imported.
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
