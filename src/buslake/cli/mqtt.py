"""The commands of the `mqtt` source."""

from buslake.cli.job import Commands


def register(commands: Commands) -> None:
    """It has none yet."""
