"""The commands of the `neutron` source."""

from buslake.cli.job import Commands


def register(commands: Commands) -> None:
    """It has none yet."""
