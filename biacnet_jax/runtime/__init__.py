"""Devices, distributed training, compilation, memory limits and process-wide tuning."""
