"""The report's methods section, written from what a run recorded, for pasting into a paper.

Sentences are in the past tense, use no config key, and state only what the files prove.
"""

from collections.abc import Iterable

from biacnet_jax.reporting.context import ReportContext, ReportedSplit
from biacnet_jax.reporting.methods_section.data import describe_split
from biacnet_jax.reporting.methods_section.evaluation import describe_evaluation
from biacnet_jax.reporting.methods_section.model import describe_model
from biacnet_jax.reporting.methods_section.training import describe_training

__all__ = ["describe_methods", "describe_split"]


def describe_methods(context: ReportContext, split: ReportedSplit) -> dict[str, str]:
    """Returns the paragraphs by heading. Without a run, there is no "Data" and no "Training"."""
    run, metadata = context.run, context.metadata
    if run is None:
        sections: dict[str, Iterable[str]] = {
            "Model": describe_model(metadata, config=None),
            "Evaluation": describe_evaluation(context, split, records=()),
        }
    else:
        config, records = run.read_config(), run.read_split_records()
        sections = {
            "Data": [describe_split(config, records, run.get_group_pattern())],
            "Model": describe_model(metadata, config),
            "Training": describe_training(run, metadata),
            "Evaluation": describe_evaluation(context, split, records),
        }
    return {heading: " ".join(sentences) for heading, sentences in sections.items()}
