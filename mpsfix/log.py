"""The `mpsfix` logger. It keeps its messages out of progress bars, and can say a thing only once."""

import contextlib
import logging
import sys

logger = logging.getLogger("mpsfix")
_said: set[str] = set()


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            # Unlike `print`, a StreamHandler does not pass on the error of a closed stream.
            logging.StreamHandler(sys.stderr).emit(record)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(message: str, level: int = logging.WARNING) -> None:
    if logger.isEnabledFor(level):
        with _progress_bars_cleared():
            logger.log(level, "mpsfix: %s", message)


def once(topic: str, message: str, level: int = logging.WARNING) -> None:
    if topic not in _said:
        _said.add(topic)
        say(message, level)


def add_note(error: BaseException, advice: str | None) -> None:
    """Adds advice to an error, unless it has some of mpsfix's already. Its type and text stay as they are."""
    if advice is None or any(str(note).startswith("mpsfix:") for note in getattr(error, "__notes__", ())):
        return
    if hasattr(error, "add_note"):
        error.add_note(f"mpsfix: {advice}")
    else:  # Python 3.10 prints no notes.
        once(advice.partition("\n")[0], advice)


def _progress_bars_cleared() -> contextlib.AbstractContextManager[object]:
    """Clears tqdm's bars around the whole logging call, since the program's own handlers write to the same terminal."""
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # Without a bar, tqdm would first have to create its lock, which is a semaphore of the system.
    return bars.external_write_mode(sys.stderr) if bars and bars._instances else contextlib.nullcontext()
