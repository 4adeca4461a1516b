// This module reads and updates the table in orders.sql. Replace it with your own storage.
import Database from "libsql";

if (!process.env.ORDERS_DATABASE) throw new Error("ORDERS_DATABASE is not set");
const database = new Database(process.env.ORDERS_DATABASE);
database.exec("PRAGMA busy_timeout = 5000");

export async function read(orderId) {
  return database.prepare("SELECT * FROM orders WHERE id = ?").get([orderId ?? null]);
}

// This fails if a webhook or another replica has changed the order since it was read. breakerd then asks again.
export async function update(order, changes) {
  const statement = database.prepare(`
    UPDATE orders SET status = ?, payment_id = ?, resolved_doubt = ?, resolved_at = ?
    WHERE id = ? AND status = ? AND waiting_since = ? AND payment_id IS ? AND resolved_at = ?`);
  const changed = { ...order, ...changes };
  const values = [changed.status, changed.payment_id, changed.resolved_doubt, changed.resolved_at];
  const asRead = [order.id, order.status, order.waiting_since, order.payment_id, order.resolved_at];
  if (statement.run([...values, ...asRead]).changes !== 1) {
    throw new Error("the order changed while it was being reconciled");
  }
}
