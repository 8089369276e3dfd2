"""Replacing a custom message that the vendor's tool computed by our own."""

from buslake.can.records import is_adopted
from buslake.lake.parquet.selection import Period, Rows
from buslake.lake.transaction import Transaction


class _Adopted:
    def __contains__(self, owner: object) -> bool:
        return is_adopted(str(owner))


def supersede(transaction: Transaction, table: str, first_us: int, last_us: int) -> None:
    """Remove the vendor's rows whose `t` lies between two times, both included."""
    transaction.drop_rows(table, Rows(_Adopted(), period=Period("t", first_us, last_us)))
