//! How the memory for request bodies and the process's file descriptors are shared out.

use super::limiter::SPARE;

/// Returns whether a request's body may grow to `size` bytes while other requests hold `others` bytes.
///
/// A body must leave room for sixteen more of its size, or an eighth of `max_buffered` if that is less, so that large
/// uploads can't starve small calls.
pub fn body_fits(size: usize, others: usize, max_buffered: usize) -> bool {
    let to_leave = size.saturating_mul(16).min(max_buffered / 8);
    others.saturating_add(size).saturating_add(to_leave) <= max_buffered
}

/// How many connections of each kind the descriptor limit has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionLimits {
    /// The most connections from callers. As many calls may be in flight, each with a descriptor for its upstream.
    pub callers: usize,
    /// The most connections accepted beyond `callers`. Each stays only for one call or its refusal.
    pub overflow: usize,
    /// The most connections to the admin API.
    pub admin: usize,
    /// The most calls in flight beyond `callers`, which are let out past overdue calls.
    pub spare: usize,
}

impl ConnectionLimits {
    pub const MOST_OVERFLOW: usize = 256;

    /// Divides the process's limit of `descriptors` among the kinds of connection.
    pub fn within(descriptors: usize, max_connections: usize, workers: usize, listeners: usize) -> Self {
        let overflow = (descriptors / 16).clamp(2, Self::MOST_OVERFLOW);
        let admin = (descriptors / 16).clamp(2, 64);
        // breakerd itself needs descriptors for the standard streams, signals, logs, reloads, name look-ups and each
        // worker's runtime.
        let own = 20 + 4 * workers + listeners;
        let spare = (descriptors / 128).min(SPARE);
        let callers = descriptors.saturating_sub(own + overflow + admin + spare) / 2;
        Self { callers: callers.clamp(1, max_connections), overflow, admin, spare }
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
    fn every_caller_has_a_descriptor_for_its_upstream() {
        assert_eq!(
            ConnectionLimits::within(128, 2048, 1, 1),
            ConnectionLimits { callers: 43, overflow: 8, admin: 8, spare: 1 }
        );
        assert_eq!(ConnectionLimits::within(1 << 20, 2048, 1, 1).callers, 2048);
        assert_eq!(ConnectionLimits::within(10, 2048, 1, 1).callers, 1);
    }
}
