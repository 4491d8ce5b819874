import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import biacnet_jax as biacnet
from biacnet_jax.reporting.context import ReportContext
from biacnet_jax.reporting.page import write_report
from biacnet_jax.tasks.evaluation import compute_split_metrics
from tests.helpers import make_labeled_predictions, make_model_config, make_model_metadata

MARKUP_NAMES = ["<img src=x>", "$a_b^$", "_hidden", "病\x00\udcff", "{{ 7 * 7 }}", "long" * 40]
PHONE_WIDTH = 390


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def open_report(browser, directory):
    """Returns the page, which must load without requests or console messages, and fit a phone."""
    page, events = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 800}), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("request", lambda request: events.append(request.url))
    page.goto(url := (directory / "report.html").as_uri())
    assert events == [url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    return page


def test_run_report_has_metrics_methods_and_figures(browser, finished_run):
    page = open_report(browser, finished_run)
    text, metrics = page.inner_text("body"), biacnet.evaluate(finished_run)["test"]
    low, high = metrics["intervals"]["accuracy"]
    assert f"{metrics['accuracy']:.3f}\n{low:.3f} to {high:.3f}" in text
    assert "28 training, 4 validation, and 8 test images" in text
    assert "trained from scratch for 3 epochs with a batch size of 8, in float32" in text
    assert "AdamW" in text and "a peak of 3 × 10⁻³" in text
    assert page.locator("img[src^='data:image/svg']").count() == 8
    assert page.locator("img[alt='Heatmap']").count() == 4
    assert len(list(finished_run.glob("figures/*"))) == 8 * 3


@pytest.mark.parametrize("class_count", [2, 7, 40])
def test_report_renders_markup_in_names_as_text(browser, tmp_path, class_count):
    classes = (MARKUP_NAMES + [f"class {index}" for index in range(40)])[:class_count]
    y_true, markup = np.arange(200) % class_count, MARKUP_NAMES[0]
    noise = np.random.default_rng(0).normal(size=(200, class_count))
    logits = 3 * np.eye(class_count)[y_true] + noise
    labeled = make_labeled_predictions([classes[index] for index in y_true], logits, classes)
    unseen = [index >= 10 for index in range(200)]
    metrics = compute_split_metrics("test", labeled, unseen, {markup: MARKUP_NAMES[:2] * 100})
    metadata = make_model_metadata(make_model_config(num_classes=class_count), tuple(classes))
    context = ReportContext(markup, "the test set", replace(metadata, origin=markup), None)
    write_report(tmp_path, context, metrics, labeled, unseen)

    page = open_report(browser, tmp_path)
    row_titles = page.locator("tbody th").all_inner_texts()
    assert all(name in row_titles for name in classes if name.isprintable())
    assert page.inner_text("h1") == markup and page.locator("img").count() == 5
    assert "10 of 200 images are leaked" in page.inner_text(".warning")
    assert f"{metrics['test_unseen']['accuracy']:.3f}" in page.inner_text(".headline")
    assert "no random sample" in page.inner_text("body")
    for stem in ("confusion", "roc", "class_calibration")[: 1 if class_count == 40 else 3]:
        text = "".join(ElementTree.parse(tmp_path / f"figures/{stem}.svg").getroot().itertext())
        assert all(name in text for name in classes[:3])


@pytest.mark.parametrize("has_class_calibration", [True, False])
def test_report_shows_class_calibration_if_metrics_have_it(
    tmp_path, monkeypatch, has_class_calibration
):
    monkeypatch.setattr("biacnet_jax.reporting.page.save_figure", lambda *_, **__: {"svg": b""})
    labeled = make_labeled_predictions("aaab", np.log([[0.6, 0.4]] * 4), "ab")
    vars(labeled)["y_pred"] = np.array([0, 0, 0, 1])  # A decision rule other than the argmax.
    metrics = compute_split_metrics("test", labeled, [True] * 4)
    if not has_class_calibration:  # As earlier releases wrote it.
        del metrics["test"]["classwise_ece"], metrics["test"]["calibration"]["raw"]["classwise_ece"]
        for row in metrics["test"]["per_class"].values():
            del row["prevalence"], row["mean_probability"], row["ece"]
    metadata = make_model_metadata(make_model_config(num_classes=2), ("a", "b"))
    context = ReportContext("title", "the test set", metadata, None)
    write_report(tmp_path, context, metrics, labeled, [True] * 4)

    html = (tmp_path / "report.html").read_text("utf-8")
    assert "For 1 of 4 images" in html
    expected_row = "<th>b</th><td>0.250</td><td>0.400</td><td>0.150</td>"
    assert (expected_row in html) == ("Calibration in the large" in html) == has_class_calibration
