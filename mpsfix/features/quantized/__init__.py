"""Frozen weights in 16 bits for a QLoRA, and optimizers with 8-bit state."""
