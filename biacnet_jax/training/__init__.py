"""Training a model.

`train.py` runs the stages of a run, `trainer.py` its epochs, and `train_step.py` one update.
"""
