-- The handlers need these columns. Add them to your own table, and point orders.py or orders.js at it.
CREATE TABLE orders (
    -- This is the route's `reference`. It must be unique across all your tenants.
    id TEXT PRIMARY KEY,
    -- Your worker takes orders that are queued. An order is waiting from just before it is sent until its result is known.
    status TEXT NOT NULL DEFAULT 'queued' CHECK (status IN ('queued', 'waiting', 'paid', 'declined')),
    -- Your worker sets this, in Unix milliseconds, when the order begins to wait. A redelivery leaves it as it is.
    waiting_since INTEGER NOT NULL DEFAULT 0,
    -- Your service adds one to this when it tries a declined order again.
    earlier_declines INTEGER NOT NULL DEFAULT 0,
    -- This is the gateway's id for the payment that paid the order. An order that is paid on a person's word has none.
    payment_id TEXT,
    -- These name the latest resolution that the handler has applied: its doubt's id, and its time in Unix milliseconds.
    resolved_doubt TEXT,
    resolved_at INTEGER NOT NULL DEFAULT 0
);
