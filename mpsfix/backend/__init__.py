"""The only reader of torch.mps, torch.accelerator and the system's memory figures."""
