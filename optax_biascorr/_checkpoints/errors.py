"""Distinguishes a corrupt checkpoint from a transient read error."""

import re
from collections.abc import Iterator


class DamageError(ValueError):
    """A checkpoint is corrupt: its content differs from what was written.

    A transient read error, such as a dropped connection, raises ``OSError`` instead.

    Examples:
        >>> issubclass(bc.DamageError, ValueError)
        True
    """


class NewerFormatError(ValueError):
    """A checkpoint has a newer format. It is not corrupt, so no older one is restored instead."""


_CORRUPTION_ERROR_TYPES = (
    *(ValueError, LookupError, TypeError, AttributeError, AssertionError, SyntaxError),
    *(FileNotFoundError, NotADirectoryError, IsADirectoryError),
)
# TensorStore raises ValueError for everything, with the status in the message. Error 2 is ENOENT.
_TRANSIENT_STATUS_PATTERN = re.compile(
    r"\b(UNAVAILABLE|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED"
    r"|ABORTED|CANCELLED|INTERNAL|UNKNOWN):|os_error_code='(?!2')|curl_code=|http_response_code='(?!404)"
)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields ``error`` and its causes. Orbax wraps the root cause in errors about its handlers."""
    while error is not None:
        yield error
        error = error.__cause__


def is_transient(error: BaseException) -> bool:
    """Returns whether anything other than the content of the files could have caused ``error``."""
    *_, root_cause = causes = list(_iterate_causes(error))
    has_transient_status = any(_TRANSIENT_STATUS_PATTERN.search(str(cause)) for cause in causes)
    return has_transient_status or not isinstance(root_cause, _CORRUPTION_ERROR_TYPES)


def format_root_cause(error: BaseException) -> str:
    *_, root_cause = _iterate_causes(error)
    return str(root_cause).partition("\n")[0][:300] or type(root_cause).__name__
