"""What one training step knows and decides. `fixes/step.py` opens it."""
