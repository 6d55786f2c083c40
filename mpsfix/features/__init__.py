"""The features that save memory or time. Each folder has its fix, its arithmetic and its self-check."""
