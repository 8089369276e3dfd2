"""Replacing rows that the vendor's tool wrote by our own."""

from buslake.can.records import ADOPTED
from buslake.lake.parquet.selection import Period, Rows
from buslake.lake.transaction import Transaction


def supersede(transaction: Transaction, table: str, first_us: int, last_us: int) -> None:
    """Remove the vendor's rows whose `t` lies between two times, both included."""
    transaction.drop_rows(table, Rows([ADOPTED], period=Period("t", first_us, last_us)))
