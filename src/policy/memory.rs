//! How `max_memory` is divided, and how much each thing is assumed to need. `bench/run limit` checks the sum.

use super::limiter::SPARE;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// This is the default of `max_memory` for a process that has no limit of its own.
pub const USUAL_MAX_MEMORY: usize = 256 * MIB;
/// However little memory there is, `max_connections` defaults to this many, since a service's pool may be mostly idle.
const FEWEST_DEFAULT_CONNECTIONS: usize = 2048;

/// This covers the program itself, the queues of its logs and spans, and the admin port.
const PROGRAM: usize = 10 * MIB;
const WORKER: usize = 512 * KIB;
const ROUTE: usize = 8 * KIB;

/// A caller's connection takes this much while it holds no buffers, counting the kernel's part.
pub const CONNECTION: usize = 4 * KIB;
/// A call takes this much towards its caller, for the buffers of an HTTP/1.1 connection or of an HTTP/2 stream.
pub const CALLER_SIDE: usize = 20 * KIB;
/// A call takes this much towards its gateway, for an HTTP/1.1 connection with TLS or for a stream with its window.
pub const GATEWAY_SIDE: usize = 44 * KIB;
pub const HTTP2_CONNECTION: usize = 48 * KIB;
/// An HTTP/2 connection takes this much more once it has carried more than one ordinary request, because its buffers
/// have grown and it may hold an unfinished head.
pub const BUSY_HTTP2_CONNECTION: usize = 128 * KIB;
/// `CALLER_SIDE` and `GATEWAY_SIDE` have room for a head and a body of this size. Larger ones need a reservation.
pub const ORDINARY: usize = 8 * KIB;
/// An HTTP/1.1 connection takes this much more once a large head has enlarged its buffers.
pub const LARGE_HEAD: usize = 64 * KIB;
/// A large response takes this much while it is held back or buffered for its caller.
pub const LARGE_RESPONSE: usize = 128 * KIB;
/// An HTTP/1.1 connection with TLS takes this much more while it reads a large response, for one encrypted record and
/// one decrypted record.
pub const LARGE_TLS_RECORDS: usize = 44 * KIB;
/// A gRPC request that streams takes this much, for its window and for the copy that a retry needs.
pub const STREAMING_REQUEST: usize = 128 * KIB;

/// How much of the shared memory a reservation may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// New work must leave the last sixteenth free.
    NewWork,
    /// The responses to admitted calls may use most of that sixteenth, so that some of them can always be read.
    ReadingResponse,
    /// Reading a head may use everything, because a request has to be read even to be refused.
    ReadingHead,
}

/// Returns whether `used` bytes in all are allowed, out of `shared`.
pub fn fits(priority: Priority, used: usize, shared: usize) -> bool {
    used <= match priority {
        Priority::NewWork => shared - shared / 16,
        Priority::ReadingResponse => shared - shared / 64,
        Priority::ReadingHead => shared,
    }
}

/// The settings from which breakerd works out how many calls and connections fit in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    pub max_memory: usize,
    pub workers: usize,
    pub routes: usize,
}

impl Plan {
    /// Returns the bytes that calls and connections share while the journal takes `journal_bytes`.
    pub fn shared(self, journal_bytes: usize) -> usize {
        // The history takes a thirty-second of the whole, and the allocator wastes about as much between blocks.
        let own = PROGRAM + self.workers * WORKER + self.routes * ROUTE + self.max_memory / 16;
        self.max_memory.saturating_sub(own + journal_bytes).max(self.max_memory / 8)
    }

    /// Returns how many ordinary calls fit. Room is left for the spare permits, which are needed when calls hang.
    pub fn ordinary_calls(self, journal_bytes: usize) -> usize {
        let shared = self.shared(journal_bytes);
        ((shared - shared / 16) / (CONNECTION + CALLER_SIDE + GATEWAY_SIDE)).saturating_sub(SPARE).max(1)
    }

    /// Returns how many callers' connections fit in a third of the memory, so that idle ones can't crowd out calls.
    pub fn most_connections(self) -> usize {
        self.shared(0) / 3 / CONNECTION
    }

    /// Returns the default of `max_connections`, which is an idle connection beside each call's own. More of them would
    /// take the memory that a hung route has to leave for the other routes.
    pub fn default_connections(self) -> usize {
        (2 * self.ordinary_calls(0)).max(FEWEST_DEFAULT_CONNECTIONS).min(self.most_connections())
    }

    /// Returns how many bytes of request bodies may be in memory, so that uploads can't crowd out other calls.
    pub fn most_buffered(self) -> usize {
        self.shared(0) / 3 * 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(mebibytes: usize) -> Plan {
        Plan { max_memory: mebibytes * MIB, workers: 1, routes: 4 }
    }

    #[test]
    fn a_route_gets_900_calls_into_96_mebibytes_and_leaves_room_for_the_others() {
        assert!(plan(96).ordinary_calls(2 * MIB) * 8 / 9 >= 900);
    }

    #[test]
    fn the_least_memory_keeps_the_default_limits_usable() {
        assert_eq!(plan(48).default_connections(), 2048);
        assert!(plan(48).most_buffered() / 8 * 7 >= 16 * MIB);
    }

    #[test]
    fn calls_keep_a_share_whatever_else_there_is() {
        assert!(Plan { routes: 10_000, ..plan(48) }.ordinary_calls(18 * MIB) >= 32);
    }
}
