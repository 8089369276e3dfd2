"""MDF logs of CAN and LIN buses, decoded with DBC files."""
