"""The exceptions that callers can catch."""


class OptionError(ValueError):
    """An option is wrong. The message names the value and the remedy."""


class CaptureError(ValueError):
    """A saved capture is missing, empty, damaged, or not a capture at all."""


class RemoteError(RuntimeError):
    """A running job could not be reached, or refused a request."""
