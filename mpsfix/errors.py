"""The errors that mpsfix raises on purpose. Any other error in its code only turns a fix off."""


class MpsfixError(Exception):
    """The user must correct something, such as a setting or an input."""


class SettingError(MpsfixError, ValueError):
    """A setting has a value that cannot be used."""


class DeviceError(MpsfixError, RuntimeError):
    """The device that was asked for is not available, or cannot do what was asked."""


class SpillError(MpsfixError, OSError):
    """Predictions could not be written to disk."""


class TimelineError(MpsfixError, ValueError):
    """A timeline file cannot be read."""


class PatchError(MpsfixError):
    """A diff cannot be applied or reverted."""


def causes_of(error: BaseException | None) -> list[BaseException]:
    """Returns the error, and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
