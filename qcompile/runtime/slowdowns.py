"""A record of the fast paths that a model has had to leave as it runs."""

from qcompile.errors import warn


class Slowdowns(dict[str, str]):
    """Each fast path that was left, with the reason. They end up in the model's report."""

    def warn(self, what: str, why: str) -> None:
        """Record `what`, and warn of it the first time."""
        if what not in self:
            self[what] = why
            warn(f"Running without {what}: {why}.")
