"""How fixes are installed, contained, reported and undone. Only torch is patched here."""
