//! Decides how far the windows of an HTTP/2 connection to a gateway may grow.
//!
//! A stream moves one window in each round trip, so a large response from far away needs a large window. The gateway
//! may fill every window while nobody reads, so all of them must fit in memory. h2 can only give all of a connection's
//! streams the same window, and so a connection with larger windows takes fewer streams.

use std::time::Duration;

use super::Moment;

/// A connection's streams start with this window, for which each call has reserved memory.
pub const FIRST_WINDOW: u32 = 32 << 10;
const LARGEST_WINDOW: usize = 4 << 20;
const GROWTH: usize = 8;
/// A connection keeps room for this many more streams, so that a payment beside a download needs no new connection.
const MORE_STREAMS: usize = 3;

/// A stream that takes longer than this over one window has little to send, since no round trip is so long.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
/// A stream must have waited this long for the gateway, so that a hiccup on a near one doesn't enlarge its window.
const LEAST_WAIT: Duration = Duration::from_millis(20);

/// Measures whether a response is held back by its window, and not by its caller or by having little to send.
pub struct FlowMeter {
    since: Moment,
    received: usize,
    waited: Duration,
    waiting_since: Option<Moment>,
}

impl FlowMeter {
    pub fn new(now: Moment) -> Self {
        Self { since: now, received: 0, waited: Duration::ZERO, waiting_since: None }
    }

    /// Notes that the caller could take more, and the gateway has sent none.
    pub fn note_wait(&mut self, now: Moment) {
        self.waiting_since.get_or_insert(now);
    }

    pub fn note_data(&mut self, bytes: usize, now: Moment) {
        if now > self.since + LONGEST_ROUND_TRIP {
            *self = Self::new(now);
        }
        self.received += bytes;
        self.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| now.saturating_sub(since));
    }

    /// Returns whether a whole window has come, and most of the time has gone on waiting for the gateway.
    pub fn is_held_back(&self, window: u32, now: Moment) -> bool {
        self.received >= window as usize && self.waited >= LEAST_WAIT.max(now.saturating_sub(self.since) / 2)
    }
}

/// The window of each of a connection's streams, and how many streams it may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Windows {
    pub size: u32,
    pub most_streams: usize,
}

impl Windows {
    pub fn bytes(self) -> usize {
        self.size as usize * self.most_streams
    }

    /// Returns larger windows for a connection that has `streams`, if they are worth having and memory is plentiful.
    /// Others use `used` bytes of the `shared` memory. One connection may take a sixteenth of it, and only while three
    /// quarters stay free.
    pub fn grown(self, streams: usize, used: usize, shared: usize) -> Option<Self> {
        let most_streams = (streams + MORE_STREAMS).min(self.most_streams).max(streams);
        let room = (shared / 16).min((shared / 4).saturating_sub(used));
        let size = (self.size as usize * GROWTH).min(LARGEST_WINDOW).min(room / most_streams.max(1));
        (size >= self.size as usize * 3 / 2).then_some(Self { size: size as u32, most_streams })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIRST: Windows = Windows { size: FIRST_WINDOW, most_streams: 256 };

    #[test]
    fn a_lone_download_gets_megabytes_in_two_steps_and_nothing_when_memory_is_busy() {
        let shared = 200 << 20;
        let grown = FIRST.grown(1, 0, shared).and_then(|windows| windows.grown(1, 0, shared));
        assert_eq!(grown, Some(Windows { size: 2 << 20, most_streams: 4 }));
        assert_eq!(FIRST.grown(1, shared / 4, shared), None);
    }

    #[test]
    fn only_a_response_that_mostly_waits_for_the_gateway_is_held_back() {
        let is_held_back = |gateway_ms, caller_ms| {
            let (mut meter, mut now) = (FlowMeter::new(Moment::ZERO), Moment::ZERO);
            (0..100).any(|_| {
                now += Duration::from_millis(caller_ms);
                meter.note_wait(now);
                now += Duration::from_millis(gateway_ms);
                meter.note_data(FIRST_WINDOW as usize / 2, now);
                meter.is_held_back(FIRST_WINDOW, now)
            })
        };
        assert_eq!(
            [(50, 0), (50, 100), (0, 1), (5000, 0)].map(|(gateway, caller)| is_held_back(gateway, caller)),
            [true, false, false, false]
        );
    }

    proptest! {
        #![proptest_config(crate::policy::seeded())]

        #[test]
        fn the_windows_of_all_streams_fit_in_free_memory(streams in 1..256usize, used in 0..100usize << 20, shared in 1..1000usize << 20) {
            let mut windows = FIRST;
            while let Some(grown) = windows.grown(streams, used, shared) {
                prop_assert!(grown.size > windows.size && grown.most_streams >= streams);
                prop_assert!(used + grown.bytes() <= shared / 4);
                windows = grown;
            }
        }
    }
}
