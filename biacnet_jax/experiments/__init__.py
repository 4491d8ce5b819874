"""Experiments that span several runs: ablations, cross-validation and model comparison."""
