"""Memory over a run: the file's writer, its reader, the verdict and the plot. docs/timeline.md has the format."""

FORMAT = "mpsfix-timeline"
VERSION = 2
