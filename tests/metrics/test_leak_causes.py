import pytest

from biacnet_jax.metrics.leak_causes import add_leak_causes, describe_leak_causes


@pytest.mark.parametrize(
    ("unseen_count", "is_external", "expected"),
    [
        (4, False, {"split": 6}),
        (10, False, {"parent_run": 6}),
        (9, False, {"split": 1, "parent_run": 5}),
        (9, True, {"external_data": 6}),
    ],
)
def test_leak_causes_are_counted_and_select_remedies(unseen_count, is_external, expected):
    metrics = {"test_unseen": {"n": 4}}
    add_leak_causes(metrics, "test", [index < unseen_count for index in range(10)], is_external)
    assert metrics["test_unseen"]["leak_causes"] == expected
    text = describe_leak_causes(metrics.values())
    assert ("split by patient" in text) == ("split" in expected)
    assert ("fine-tuned" in text) == ("parent_run" in expected)
