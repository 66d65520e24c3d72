"""Errors that a user can mend. Commands print them without a traceback."""


class UserError(Exception):
    """A wrong path, key or value. The message names the cause and the remedy."""


class IncompatibleError(UserError):
    """Valid parts that cannot work together: an error in a single run, a skipped cell in a sweep."""


class CellError(Exception):
    """Something outside specsweep failed, such as a server. The cell fails with this message alone."""


class NoBaselineError(CellError):
    """A runner has no way to decode plainly. Its other cells run, and have no speed-up."""
