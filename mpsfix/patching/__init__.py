"""How fixes are installed, contained, reported and undone. Nothing here knows a patched library."""
