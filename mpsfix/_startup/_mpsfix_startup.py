"""Runs in every Python process of the environment, so it imports nothing until MPSFIX asks."""

import os

#: True while this module is importing mpsfix.
starting = False
#: Whether Python has run the start-up file; `mpsfix doctor` asks.
ran = False


def start() -> None:
    global ran, starting
    ran = True
    if os.environ.get("MPSFIX", "").strip(" \t\r\n'\"").lower() in ("", "0", "false", "no", "off"):
        return
    starting = True
    try:
        import mpsfix  # noqa: F401
    except Exception as error:
        os.write(2, f"mpsfix: could not start, so this program runs without it: {error!r}\n".encode())
    finally:
        starting = False
