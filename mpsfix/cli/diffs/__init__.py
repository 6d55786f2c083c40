"""The diffs against upstream releases: what each is, and applying them to a tree."""
