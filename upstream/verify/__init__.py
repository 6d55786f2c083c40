"""Proves each diff of patches/ against its base release. `scripts/verify-upstream` runs it."""
