"""The exceptions that shmreplay raises besides the built-in ones."""


class ReplayError(Exception):
    """Base class of shmreplay's own errors."""


class SchemaError(ReplayError, ValueError):
    """Fields are declared wrongly, or a value does not fit its field."""


class EmptyError(ReplayError):
    """There is nothing to draw, or too little for a draw without replacement."""


class ClosedError(ReplayError):
    """The object was used after `close()`."""


class FormatError(ReplayError):
    """A block or checkpoint is damaged, or comes from a newer release."""


class CollectorError(ReplayError):
    """A collector raised an exception, or was killed more often than allowed."""


class UnknownIdError(KeyError, ValueError):
    """An id that was never issued: out of range, and not stored either."""

    __str__ = ValueError.__str__  # KeyError's would put the message in quotes.
