"""Formats the shortcut audit as text."""

from collections.abc import Mapping

from biacnet_jax.data.audit.shortcuts import ProbeMetrics, ShortcutAudit
from biacnet_jax.errors import format_truncated_list

_MAX_CLASS_COUNT = 8


def format_shortcut_audit(audit: ShortcutAudit) -> list[str]:
    if audit["baseline"] is None:
        return [f"Shortcuts: not examined, since {audit['not_examined']}."]
    lines = [
        f"Shortcuts: the label predicted without anatomy, cross-validated on {audit['images']:,} "
        + audit["scope"],
        f"{'accuracy':>10}{'balanced':>10}",
        _format_row(audit["baseline"], "Majority class"),
        *(_format_row(x, f"{x['title']}: {x['verdict']}") for x in audit["sources"].values()),
    ]
    if skipped := audit["skipped_classes"]:
        lines.append(f"Not examined, with too few groups: {format_truncated_list(skipped)}")
    for source in (x for x in audit["sources"].values() if x["is_shortcut"]):
        lines.append(
            f"Warning: the {source['title'].lower()} {source['verdict']}. "
            "A model may use it instead of anatomy."
        )
        if source["classes"]:
            classes = format_truncated_list(list(source["classes"]), _MAX_CLASS_COUNT)
            lines.append(f"  It identifies {classes}")
        lines += [f"  {cue}: {_format_frequencies(x)}" for cue, x in source["cues"].items()]
    return lines


def _format_row(metrics: ProbeMetrics, title: str) -> str:
    return f"{metrics['accuracy']:>10.3f}{metrics['balanced_accuracy']:>10.3f}  {title}"


def _format_frequencies(frequencies: Mapping[str, float]) -> str:
    """Lists the frequencies, or only the highest and lowest if there are many classes."""
    items = [f"{name} {100 * value:.0f}%" for name, value in frequencies.items()]
    if len(items) > _MAX_CLASS_COUNT:
        items[_MAX_CLASS_COUNT // 2 : -_MAX_CLASS_COUNT // 2] = ["…"]
    return ", ".join(items)
