"""The `mpsfix` logger, which says each thing once."""

import logging
import sys

logger = logging.getLogger("mpsfix")
_said: set[str] = set()


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            print(record.getMessage(), file=sys.stderr)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def once(topic: str, message: str, level: int = logging.WARNING) -> None:
    if topic not in _said:
        _said.add(topic)
        logger.log(level, "mpsfix: %s", message)


def forget() -> None:
    _said.clear()
