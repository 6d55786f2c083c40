"""Memory over a run: the file's writer, its reader, the verdict and the plot. See docs/development/formats.md."""

FORMAT = "mpsfix-timeline"
VERSION = 2
