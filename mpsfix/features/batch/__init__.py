"""Decides the shape at which a backbone runs a batch: padded to a usual length, or with its padding skipped."""
