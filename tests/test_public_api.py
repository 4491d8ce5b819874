"""The names that released docs show keep working, and every exported name is documented."""

import inspect
import shlex
import typing

import pytest

import biacnet_jax as biacnet
from biacnet_jax.cli.arguments import create_parser

RELEASED_COMMANDS = """
train --config C --data D --labels L --out O --set k=v --set k=v
check --config C --data D --labels L --out O --set k=v
evaluate M --data D --labels L --out O --set k=v --by sex --by age --flips --precision bfloat16
predict M A B --out O.csv --flips --precision auto
explain M A B --out O --masks D --class K --layer fused --method gradcam++ --percentile 9
explain M --out O --deletion 100 --precision float32
study ablation --config C --data D --rows R --seeds 3 --split val --job 1/6 --out O --set k=v
study crossval --config C --data D --folds 5 --job 1/6 --out O --set k=v
compare A B C.csv --out O.json
convert S --out O --classes a,b --variant paper --mean 0,0,0 --std 1,1,1 --image-size 224
export M --format stablehlo --out O
"""
RELEASED_PARAMETERS = {
    "train": "config out",
    "load": "model precision flips",
    "check": "config out",
    "evaluate": "model data out precision by table flips explain",
    "predict": "model images out precision flips",
    "explain": "model images out masks precision layer method target percentile deletion",
    "ablation": "config out rows seeds split job",
    "crossval": "config out folds job",
    "compare": "sources out",
    "convert": "source out classes variant mean std image_size",
    "export": "model out format",
    "Classifier.predict": "self images",
    "Classifier.explain": "self images percentile layer method target",
    "Classifier.save": "self folder",
    "Config.override": "self changes",
}
RELEASED_CONFIG_KEYS = {
    "model": """backbone pretrained variant image_size num_classes global_stream local_stream
        communication steps alpha beta gate merge class_token dropout""",
    "data": """dataset path labels file_column label_column group_column split_column window
        skip_unreadable url sha256 split_by split_seed folds fold mean std statistics
        statistics_images folder_suffix""",
    "augment": """enabled preset crop_area crop_ratio horizontal_flip vertical_flip rotation
        brightness contrast saturation hue grey blur blur_kernel blur_sigma erase erase_area
        erase_ratio erase_value mixup mixup_alpha cutmix cutmix_alpha""",
    "train": """epochs batch_size micro_batch_size rematerialise learning_rate layer_decay schedule
        warmup step_epochs step_factor weight_decay weight_decay_on clip_norm stochastic_depth
        balance class_weight_power sampler_power small_steps small_size new_layers freeze_epochs
        seed device workers precision checkpoint_minutes""",
    "explain": "images percentile layer method",
}


def get_export(name):
    class_name, _, attribute = name.rpartition(".")
    return getattr(getattr(biacnet, class_name) if class_name else biacnet, attribute)


def list_public_callables():
    for name in biacnet.__all__:
        export = getattr(biacnet, name)
        if not inspect.isclass(export):
            yield name
            continue
        for attribute in vars(export):
            if not attribute.startswith("_") and inspect.isroutine(getattr(export, attribute)):
                yield f"{name}.{attribute}"


@pytest.mark.parametrize("command", RELEASED_COMMANDS.strip().splitlines())
def test_released_options_parse(command):
    _, unknown = create_parser().parse_known_args(shlex.split(command))
    assert unknown == []


@pytest.mark.parametrize(("name", "parameters"), RELEASED_PARAMETERS.items())
def test_released_parameters_keep_their_names_and_order(name, parameters):
    expected = parameters.split()
    assert list(inspect.signature(get_export(name)).parameters)[: len(expected)] == expected


def test_released_config_keys_exist():
    expected = {f"{x}.{key}" for x, keys in RELEASED_CONFIG_KEYS.items() for key in keys.split()}
    assert expected <= biacnet.Config().to_flat_dict().keys()


@pytest.mark.parametrize("name", biacnet.__all__)
def test_every_export_has_a_docstring(name):
    docstring = getattr(biacnet, name).__doc__
    assert docstring and not docstring.startswith(f"{name}(")  # A dataclass generates that one.


@pytest.mark.parametrize("name", list(list_public_callables()))
def test_docstrings_describe_arguments_and_result(name):
    function = get_export(name)
    docstring, signature = inspect.getdoc(function) or "", inspect.signature(function)
    assert docstring
    for parameter in signature.parameters.keys() - {"self"}:
        assert f"{parameter}:" in docstring.partition("Args:")[2]
    if signature.return_annotation not in (None, typing.NoReturn):
        assert "Returns" in docstring or "Yields" in docstring
