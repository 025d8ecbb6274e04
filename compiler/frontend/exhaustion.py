"""Tells a machine that has run out of disk or memory from an upload that is at fault."""

import errno


def reraise_if_exhausted(error: BaseException) -> None:
    """For handlers that would otherwise blame the upload."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number in (errno.ENOSPC, errno.EDQUOT):
        raise error
    if number == errno.ENOMEM:  # as mmap reports it
        raise MemoryError from error
