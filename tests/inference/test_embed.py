import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.output_directories import STUDY, mark_directory
from tests.helpers import assert_user_error, make_noise_image, write_dicom
from tests.interop.checkpoint_helpers import IMAGENET_VIT, write_safetensors


def read_embeddings(path):
    with np.load(path, allow_pickle=False) as arrays:
        assert sorted(arrays) == ["embeddings", "paths"]
        return arrays["paths"].tolist(), arrays["embeddings"]


@pytest.mark.parametrize("flips", [False, True])
def test_embeddings_are_the_input_of_the_classifier(
    finished_run, image_directory, cli, tmp_path, flips
):
    options = ["--out", tmp_path / "out.npz", *["--flips"] * flips]
    assert cli("embed", finished_run, image_directory, *options).status == 0
    paths, embeddings = read_embeddings(tmp_path / "out.npz")
    classifier = biacnet.load(finished_run, flips=flips)
    expected = classifier.predict(image_directory)
    assert paths == expected.paths
    assert (embeddings.shape, embeddings.dtype) == ((40, 32), np.float32)
    kernel, bias = (np.asarray(classifier.weights[f"classifier.{x}"]) for x in ("kernel", "bias"))
    np.testing.assert_allclose(embeddings @ kernel + bias, expected.logits, atol=1e-5)
    np.testing.assert_array_equal(classifier.embed(image_directory), embeddings)
    np.testing.assert_array_equal(classifier.embed(np.array(paths)), embeddings)


def test_classifier_embed_takes_every_input_of_predict(finished_run, tmp_path):
    classifier, pixels = biacnet.load(finished_run), make_noise_image(0)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    dicom_path = write_dicom(tmp_path / "image.dcm", pixels, "RGB")
    images = [pixels, Image.fromarray(pixels), tmp_path / "image.png", dicom_path]
    embeddings = classifier.embed(iter(images))
    np.testing.assert_allclose(embeddings, embeddings[[0] * 4], atol=1e-6)
    assert classifier.embed(np.stack([pixels] * 2)).shape == (2, 32)
    assert classifier.embed([]).shape == (0, 32)


def test_embed_lists_unreadable_files_after_writing(finished_run, image_directory, cli, tmp_path):
    readable = sorted((image_directory / "round").iterdir())[:2]
    (empty := tmp_path / "empty.jpg").touch()
    options = ["--out", tmp_path / "out.npz"]
    assert_user_error(cli("embed", finished_run, empty, *options), "empty.jpg")
    assert list(tmp_path.iterdir()) == [empty]

    assert_user_error(cli("embed", finished_run, readable[0], empty, readable[1], *options), empty)
    paths, embeddings = read_embeddings(tmp_path / "out.npz")
    assert paths == list(map(str, readable))
    np.testing.assert_array_equal(embeddings, biacnet.load(finished_run).embed(readable))


def test_embed_replaces_only_its_unmodified_output(finished_run, image_directory, cli, tmp_path):
    for label in ("round", "ringed"):
        assert biacnet.embed(finished_run, image_directory / label, tmp_path / "out.npz") == 10
    assert all("/ringed/" in path for path in read_embeddings(tmp_path / "out.npz")[0])
    for name, reason in (("out.npz", "was modified"), ("dataset.npz", "was not written")):
        np.savez(tmp_path / name, images=[1])
        result = cli("embed", finished_run, image_directory, "--out", tmp_path / name)
        assert_user_error(result, name, reason)
        assert list(np.load(tmp_path / name)) == ["images"]


def test_embed_rejects_invalid_arguments(finished_run, image_directory, cli, tmp_path):
    mark_directory(tmp_path / "study", STUDY)
    for model, options, message in (
        (finished_run, ["--out", tmp_path / "out.npy"], "must be a .npz file"),
        (finished_run, ["--image-size", 64], "Omit --image-size"),
        (finished_run, ["--backbone-args", "num_heads=4"], "--backbone-args"),
        (tmp_path / "study", [], "one of its run directories"),
        (tmp_path / "missing", [], "does not exist"),
        ("vit_tiny_patch16_224", ["--image-size", 0], "--image-size"),
        ("vit_tiny_patch16_224", ["--backbone-args", "12"], "--backbone-args"),
    ):
        result = cli("embed", model, image_directory, "--out", tmp_path / "out.npz", *options)
        assert_user_error(result, message)


def test_embed_takes_a_backbone_without_a_classifier(image_directory, cli, tmp_path):
    def remove_classifier(tensors):
        return {key: x for key, x in tensors.items() if not key.startswith("head.")}

    images, options = image_directory / "round", ["--out", tmp_path / "out.npz"]
    weights_path = write_safetensors(tmp_path, IMAGENET_VIT, "timm")
    biacnet.convert(weights_path, tmp_path / "model")
    expected = biacnet.load(tmp_path / "model").embed(images)
    write_safetensors(tmp_path, IMAGENET_VIT, "timm", remove_classifier)
    assert cli("embed", weights_path, images, *options).status == 0
    np.testing.assert_allclose(read_embeddings(tmp_path / "out.npz")[1], expected, atol=1e-6)
    for changes in (["--image-size", 32], ["--backbone-args", "num_heads=4"]):
        assert cli("embed", weights_path, images, *options, *changes).status == 0
        assert np.abs(read_embeddings(tmp_path / "out.npz")[1] - expected).max() > 1e-3


@pytest.mark.peer
def test_embeddings_of_a_hub_backbone_equal_timms(image_directory, tmp_path):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    biacnet.embed(name, sorted((image_directory / "round").iterdir())[:2], tmp_path / "out.npz")
    paths, embeddings = read_embeddings(tmp_path / "out.npz")
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = network(torch.stack([transform(Image.open(x).convert("RGB")) for x in paths]))
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)
