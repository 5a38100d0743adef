"""The error for a capture that cannot be compared."""

from fpfactory.core.errors import FactoryError


class FailureToAcquireError(FactoryError):
    """An image has no usable ridges, so it is neither a match nor a non-match."""
