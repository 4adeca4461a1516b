"""This module reads and updates the table in orders.sql. Replace it with your own storage."""

import os
import sqlite3
from contextlib import closing
from typing import Any, NamedTuple

DATABASE = os.environ["ORDERS_DATABASE"]


class Order(NamedTuple):
    id: str
    status: str
    waiting_since: int
    earlier_declines: int
    payment_id: str | None
    resolved_doubt: str | None
    resolved_at: int


def read(order_id: str | None) -> Order | None:
    with closing(sqlite3.connect(DATABASE)) as database:
        row = database.execute(f"SELECT {', '.join(Order._fields)} FROM orders WHERE id = ?", [order_id]).fetchone()
    return Order(*row) if row else None


def update(order: Order, **changes: Any) -> None:
    """Fails if a webhook or another replica has changed the order since it was read. breakerd then asks again."""
    statement = """
        UPDATE orders SET status = ?, payment_id = ?, resolved_doubt = ?, resolved_at = ?
        WHERE id = ? AND status = ? AND waiting_since = ? AND payment_id IS ? AND resolved_at = ?"""
    new = order._replace(**changes)
    values = [new.status, new.payment_id, new.resolved_doubt, new.resolved_at]
    as_read = [order.id, order.status, order.waiting_since, order.payment_id, order.resolved_at]
    with closing(sqlite3.connect(DATABASE)) as database, database:
        if database.execute(statement, values + as_read).rowcount != 1:
            raise RuntimeError("the order changed while it was being reconciled")
