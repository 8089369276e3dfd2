"""Errors, split by what the caller does next. Each holds only its message, so all of them pickle."""


class BuslakeError(Exception):
    """The root of every error that buslake raises on purpose."""


class SettingsError(BuslakeError):
    """A setting, a control file or a query is wrong. Fix it and run again."""


class BadInputError(BuslakeError):
    """One input cannot be read. It is set aside and the job goes on."""


class TransientError(BuslakeError):
    """Storage, the network or a broker failed in a way that can pass. The step is retried."""


class ConflictError(TransientError):
    """Another writer first committed something that this transaction depends on."""


class JobFailedError(BuslakeError):
    """A job ran to its end but left work undone. All that it did do is committed."""


class DamagedLakeError(BuslakeError):
    """A file or a record of the lake is missing or altered. `buslake repair` mends it."""


class UnknownOutcomeError(BuslakeError):
    """The store went away in the middle of a commit, which may have landed. The next run finds out."""
