"""Logging, files, locks, threads and plotting, independent of the model and the data."""
