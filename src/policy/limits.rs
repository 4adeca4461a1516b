//! How many connections, calls and bytes of request bodies the process has room for, and which limit decides each.

use super::limiter::SPARE;
use super::memory::Plan;

/// Returns whether a request's body may grow to `size` bytes while other requests hold `others` bytes.
///
/// A body must leave room for sixteen more of its size, or an eighth of `max_buffered` if that is less, so that large
/// uploads can't starve small calls.
pub fn body_fits(size: usize, others: usize, max_buffered: usize) -> bool {
    let to_leave = size.saturating_mul(16).min(max_buffered / 8);
    others.saturating_add(size).saturating_add(to_leave) <= max_buffered
}

/// A limit that an operator can raise, with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    MaxInFlight(u32),
    MaxConnections(usize),
    MaxBuffered(usize),
    MaxMemory(usize),
    Descriptors(usize),
    Timeout(std::time::Duration),
}

impl Limit {
    pub fn name(self) -> &'static str {
        match self {
            Self::MaxInFlight(_) => "max_in_flight",
            Self::MaxConnections(_) => "max_connections",
            Self::MaxBuffered(_) => "max_buffered",
            Self::MaxMemory(_) => "max_memory",
            Self::Descriptors(_) => "the descriptor limit",
            Self::Timeout(_) => "timeout",
        }
    }
}

/// How much of something there is room for, and the limit that leaves no room for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bound {
    pub most: usize,
    pub limit: Limit,
}

impl Bound {
    /// Returns the lower of the two bounds, or `self` if they are equal.
    fn or_lower(self, other: Self) -> Self {
        if other.most < self.most { other } else { self }
    }
}

/// The memory, the descriptors and the settings from which [`Limits::within`] works out the process's limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resources {
    pub memory: Plan,
    pub descriptors: usize,
    /// The listeners and the reconciler need this many of the descriptors.
    pub descriptors_set_aside: usize,
    /// This is `None` if the file doesn't set it.
    pub max_connections: Option<usize>,
    pub max_buffered: usize,
}

/// The limits that all routes share.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: Plan,
    /// The most connections from callers. Each has a second descriptor, for its call's connection to the upstream.
    pub callers: Bound,
    /// The most bytes of request bodies.
    pub buffered: Bound,
    /// The most connections accepted beyond `callers`. Each stays only for one call or its refusal.
    pub overflow: usize,
    /// The most connections to the admin API.
    pub admin: usize,
    /// The most calls in flight beyond [`Self::calls`], which are let out past overdue calls.
    pub spare: usize,
}

impl Limits {
    pub const MOST_OVERFLOW: usize = 256;

    pub fn within(resources: Resources) -> Self {
        let Resources { memory, descriptors, descriptors_set_aside, max_connections, max_buffered } = resources;
        let overflow = (descriptors / 16).clamp(2, Self::MOST_OVERFLOW);
        let admin = (descriptors / 16).clamp(2, 64);
        // breakerd itself needs descriptors for the standard streams, signals, logs, reloads, name look-ups and each
        // worker's runtime.
        let own = 20 + 4 * memory.workers + descriptors_set_aside;
        let spare = (descriptors / 128).min(SPARE);
        let pairs = descriptors.saturating_sub(own + overflow + admin + spare) / 2;

        let by_memory = |most| Bound { most, limit: Limit::MaxMemory(memory.max_memory) };
        let wanted = match max_connections {
            Some(most) => Bound { most, limit: Limit::MaxConnections(most) },
            None => by_memory(memory.default_connections()),
        };
        let callers = wanted
            .or_lower(by_memory(memory.most_connections()))
            .or_lower(Bound { most: pairs.max(1), limit: Limit::Descriptors(descriptors) });
        let buffered = Bound { most: max_buffered, limit: Limit::MaxBuffered(max_buffered) }
            .or_lower(by_memory(memory.most_buffered()));
        Self { memory, callers, buffered, overflow, admin, spare }
    }

    /// Returns the most calls in flight on all routes together, while the journal takes `journal_bytes`.
    pub fn calls(&self, journal_bytes: usize) -> Bound {
        self.callers.or_lower(Bound { most: self.memory.ordinary_calls(journal_bytes), limit: self.max_memory() })
    }

    pub fn max_memory(&self) -> Limit {
        Limit::MaxMemory(self.memory.max_memory)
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

    fn limits(mebibytes: usize, descriptors: usize, max_connections: Option<usize>) -> Limits {
        let memory = Plan { max_memory: mebibytes << 20, workers: 1, routes: 1 };
        let max_buffered = 32 << 20;
        Limits::within(Resources { memory, descriptors, descriptors_set_aside: 1, max_connections, max_buffered })
    }

    #[test]
    fn every_caller_has_a_descriptor_for_its_upstream() {
        let Limits { callers, overflow, admin, spare, .. } = limits(256, 128, Some(2048));
        assert_eq!((callers.most, overflow, admin, spare), (43, 8, 8, 1));
        assert_eq!(limits(256, 1 << 20, Some(2048)).callers.most, 2048);
        assert_eq!(limits(256, 10, None).callers.most, 1);
    }

    #[test]
    fn each_bound_names_the_limit_that_would_have_to_be_raised() {
        let named = |limits: Limits| [limits.callers.limit, limits.calls(0).limit];
        let memory = Limit::MaxMemory(256 << 20);
        assert_eq!(named(limits(256, 1 << 20, None)), [memory; 2]);
        assert_eq!(named(limits(256, 1024, None)), [Limit::Descriptors(1024); 2]);
        assert_eq!(named(limits(256, 1 << 20, Some(100))), [Limit::MaxConnections(100); 2]);
        assert_eq!(named(limits(256, 1 << 20, Some(10_000))), [Limit::MaxConnections(10_000), memory]);
        assert_eq!(named(limits(256, 1 << 20, Some(100_000))), [memory; 2]);
        assert_eq!(limits(256, 1024, None).buffered.limit, Limit::MaxBuffered(32 << 20));
        assert_eq!(limits(48, 1024, None).buffered.limit, Limit::MaxMemory(48 << 20));
    }
}
