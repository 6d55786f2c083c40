"""Reads the device, macOS and torch's internal state, and knows what each torch release does."""
