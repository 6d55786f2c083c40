"""Memory policies: when to release, how to hold a limit, how to measure a peak, when to warn."""
