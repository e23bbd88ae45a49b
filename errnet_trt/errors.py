"""User-facing exceptions."""


class Refusal(Exception):
    """An input or the environment is invalid. The message states the cause and the remedy."""


class Unavailable(Refusal):
    """A dependency or device is missing, or a model is stale. Commands that take several models report and skip it."""


class InvalidImage(ValueError):
    """Decoded pixels cannot be interpreted. The message is a clause, to which the decoder adds the file's name."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a third-party `error`, truncated to fit in a `Refusal` message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
