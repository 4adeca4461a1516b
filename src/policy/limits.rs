//! How memory and descriptors are shared out.

/// Whether a request's body may grow to `size` while `others` bytes are held for other requests.
///
/// A body must leave room for sixteen of its own size, or an eighth of the whole, so large ones can't starve small.
pub fn body_fits(size: usize, others: usize, max_buffered: usize) -> bool {
    let to_leave = size.saturating_mul(16).min(max_buffered / 8);
    others.saturating_add(size).saturating_add(to_leave) <= max_buffered
}

/// How many connections of each kind the descriptor limit has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seats {
    /// Callers who are served. Each has a second descriptor set aside for its upstream.
    pub callers: usize,
    /// Callers past the limit, who stay only to be told so.
    pub turned_away: usize,
    pub admin: usize,
}

impl Seats {
    pub const MOST_TURNED_AWAY: usize = 256;

    pub fn within(descriptors: usize, max_connections: usize, workers: usize, listeners: usize) -> Self {
        let (turned_away, admin) =
            ((descriptors / 16).clamp(2, Self::MOST_TURNED_AWAY), (descriptors / 16).clamp(2, 64));
        // The standard streams, signals, logs, files being reloaded, name look-ups, and each runtime's own.
        let own = 20 + 4 * workers + listeners;
        let callers = descriptors.saturating_sub(own + turned_away + admin) / 2;
        Self { callers: callers.clamp(1, max_connections), turned_away, admin }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_of_any_size_leave_room_for_smaller_ones() {
        for size in [16 << 20, 1 << 20, 64 << 10] {
            let mut held = 0;
            while body_fits(size, held, 32 << 20) {
                held += size;
            }
            assert!((16 << 20..=32 << 20).contains(&held));
            assert!((0..200).all(|calls| body_fits(4096, held + calls * 4096, 32 << 20)), "{size}");
        }
    }

    #[test]
    fn every_seated_caller_has_a_descriptor_for_its_upstream() {
        assert_eq!(Seats::within(128, 2048, 1, 1), Seats { callers: 43, turned_away: 8, admin: 8 });
        assert_eq!(Seats::within(1 << 20, 2048, 1, 1).callers, 2048);
        assert_eq!(Seats::within(10, 2048, 1, 1).callers, 1);
    }
}
