"""Runs in every Python process of the environment, so it imports nothing until MPSFIX asks."""

import os


def start() -> None:
    if os.environ.get("MPSFIX", "").strip().strip("'\"").lower() in ("", "0", "false", "no", "off"):
        return
    try:
        import mpsfix  # noqa: F401
    except Exception as error:
        os.write(2, f"mpsfix: could not start, so this program runs without it: {error!r}\n".encode())
