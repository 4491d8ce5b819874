"""biacnet-jax beside the same network in PyTorch: `python -m benchmarks.speed`."""
