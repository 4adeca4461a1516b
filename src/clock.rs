//! The real clock, which supplies the times that `policy` takes as arguments.
//!
//! It stands still while the process is frozen or starved, so that breakerd's own pause is never mistaken for a slow
//! gateway or caller. A heartbeat thread keeps moving a horizon a little ahead of the present, and the clock can't pass
//! that horizon. If the heartbeat is late, the time beyond the horizon counts as a pause.
//!
//! A pause matters only while something is being timed. So the heartbeat sleeps unless someone holds a [`PauseWatch`].

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::task::{Context, Poll, ready};
use std::thread::Thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use jiff::Timestamp;
use tokio::time::Sleep;

use crate::policy::{self, Moment};

const HEARTBEAT: Duration = Duration::from_millis(100);

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The total length of the pauses up to the latest heartbeat, in nanoseconds.
static PAUSED: AtomicU64 = AtomicU64::new(0);
/// The time that the clock can't pass until the next heartbeat, in nanoseconds.
static HORIZON: AtomicU64 = AtomicU64::new(u64::MAX);
/// The number of [`PauseWatch`] values that exist.
static WATCHES: AtomicUsize = AtomicUsize::new(0);
static HEARTBEAT_THREAD: OnceLock<Thread> = OnceLock::new();
static IS_ASLEEP: AtomicBool = AtomicBool::new(false);

/// Returns how long the process has been running, not counting its pauses.
pub fn now() -> Moment {
    read().now
}

/// Returns how long the process has been running, including its pauses. Use it for things that go on during a pause,
/// such as an idle connection ageing at the gateway.
pub fn uptime() -> Duration {
    ORIGIN.elapsed()
}

/// The values of [`now`] and [`uptime`] at one instant.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub now: Moment,
    pub uptime: Duration,
}

pub fn read() -> Reading {
    // The horizon is read first, so that a heartbeat between the two loads can't make a pause count as running time.
    let horizon = HORIZON.load(Acquire);
    let paused = PAUSED.load(Acquire);
    let uptime = uptime();
    Reading { now: Duration::from_nanos((uptime.as_nanos() as u64).saturating_sub(paused).min(horizon)), uptime }
}

impl Reading {
    /// Returns how long the process was paused between the two readings.
    pub fn paused_since(self, earlier: Self) -> Duration {
        (self.uptime - self.now).saturating_sub(earlier.uptime - earlier.now)
    }

    fn instant(self, moment: Moment) -> tokio::time::Instant {
        (*ORIGIN + (self.uptime - self.now) + moment).into()
    }
}

/// Starts the heartbeat thread. Until it runs, the clock notices no pause.
pub fn start_heartbeat() -> std::io::Result<()> {
    let beat = || {
        loop {
            let Reading { now, uptime } = read();
            PAUSED.store((uptime - now).as_nanos() as u64, Release);
            // The flag is set before the count is read, so a watch that begins meanwhile either is seen or wakes us.
            IS_ASLEEP.store(true, SeqCst);
            if WATCHES.load(SeqCst) == 0 {
                HORIZON.store(u64::MAX, Release);
                std::thread::park();
            } else {
                IS_ASLEEP.store(false, SeqCst);
                HORIZON.store(horizon_after(now), Release);
                std::thread::sleep(HEARTBEAT);
            }
        }
    };
    let heartbeat = crate::threads::spawn_vital("heartbeat", beat)?;
    HEARTBEAT_THREAD.get_or_init(|| heartbeat.thread().clone());
    Ok(())
}

fn horizon_after(now: Moment) -> u64 {
    (now + 2 * HEARTBEAT).as_nanos() as u64
}

/// Makes the clock notice pauses until this is dropped. Hold one while timing a gateway, a caller or a disk.
pub struct PauseWatch(());

impl PauseWatch {
    pub fn begin() -> Self {
        WATCHES.fetch_add(1, SeqCst);
        if IS_ASLEEP.load(SeqCst)
            && IS_ASLEEP.swap(false, SeqCst)
            && let Some(heartbeat) = HEARTBEAT_THREAD.get()
        {
            // A pause may begin before the heartbeat gets a turn on the CPU, so the first horizon is set here.
            HORIZON.compare_exchange(u64::MAX, horizon_after(now()), Release, Acquire).ok();
            heartbeat.unpark();
        }
        Self(())
    }
}

impl Drop for PauseWatch {
    fn drop(&mut self) {
        WATCHES.fetch_sub(1, SeqCst);
    }
}

/// Returns the real instant at which this clock will reach `moment`, if there is no further pause.
pub fn instant(moment: Moment) -> tokio::time::Instant {
    // This takes a fresh reading, since a worker can wake from a pause before the heartbeat has recorded it.
    read().instant(moment)
}

/// Works like [`instant`] without reading the clock, and so may return too early an instant just after a pause. That
/// suits [`Timer`], which checks the time when it fires.
fn instant_or_earlier(moment: Moment) -> tokio::time::Instant {
    (*ORIGIN + Duration::from_nanos(PAUSED.load(Acquire)) + moment).into()
}

/// Returns the real instant at which [`uptime`] will have this value.
pub fn instant_of_uptime(uptime: Duration) -> tokio::time::Instant {
    (*ORIGIN + uptime).into()
}

/// Returns the next instant at which the uptime is a multiple of `period`. Timers that use this share their wake-ups.
pub fn next_multiple(period: Duration) -> tokio::time::Instant {
    instant_of_uptime(policy::next_multiple(period, uptime()))
}

/// Returns the time of day at a past `moment`. It counts back from now, so it follows corrections to the system clock.
pub fn time_of_day(moment: Moment) -> Timestamp {
    ago(now().saturating_sub(moment))
}

pub fn ago(duration: Duration) -> Timestamp {
    let present = Timestamp::now();
    present.checked_sub(duration).unwrap_or(present)
}

/// Returns the time of day in milliseconds since the Unix epoch, which is how the journal stores times.
pub fn unix_millis() -> u64 {
    unix_time().as_millis() as u64
}

pub fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn from_unix_millis(millis: u64) -> Timestamp {
    millis.try_into().ok().and_then(|millis| Timestamp::from_millisecond(millis).ok()).unwrap_or(Timestamp::MAX)
}

/// Returns how long it is until `time`, or zero if it has passed.
pub fn until(time: Timestamp) -> Duration {
    time.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

/// Formats a time as RFC 3339 with milliseconds, the form of every time that breakerd writes.
pub fn rfc3339(time: Timestamp) -> String {
    format!("{time:.3}")
}

/// Formats a Unix time in milliseconds as RFC 3339.
pub fn format_millis(unix_millis: u64) -> String {
    rfc3339(from_unix_millis(unix_millis))
}

/// A deadline on the clock that stands still during pauses. Poll it after the input that it limits, so that input which
/// has already arrived wins.
pub struct Timer {
    sleep: Pin<Box<Sleep>>,
    due: Moment,
    /// Whether the deadline has been seen to pass once. The timer fires the second time.
    is_overdue: bool,
}

impl Timer {
    pub fn at(due: Moment) -> Self {
        Self { sleep: Box::pin(tokio::time::sleep_until(instant_or_earlier(due))), due, is_overdue: false }
    }

    /// Moves the deadline. Moving it to a later time costs far less than making a new timer.
    pub fn reset(&mut self, due: Moment) {
        self.sleep.as_mut().reset(instant_or_earlier(due));
        self.due = due;
        self.is_overdue = false;
    }

    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        loop {
            // A peer that floods its connection uses up the task's tokio budget, after which polling even an elapsed
            // `Sleep` returns `Pending`.
            if !self.sleep.is_elapsed() {
                ready!(self.sleep.as_mut().poll(context));
            }
            // At the deadline, sleep one more millisecond. The runtime then checks for input once more, so anything
            // that has arrived beats the timer.
            let left = self.due.saturating_sub(now());
            if left.is_zero() && std::mem::replace(&mut self.is_overdue, true) {
                return Poll::Ready(());
            }
            self.sleep.as_mut().reset(tokio::time::Instant::now() + left.max(Duration::from_millis(1)));
        }
    }
}

/// Runs `future` until the deadline `due`. Returns its output, or `None` if the deadline comes first.
pub async fn before<T>(due: Moment, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    let mut timer = Timer::at(due);
    let raced = poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.poll(context).map(|()| None),
    });
    raced.await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_moves_by_a_pause_that_no_heartbeat_has_recorded() {
        let just_woken = Reading { now: Duration::from_secs(1), uptime: Duration::from_secs(11) };
        assert_eq!(just_woken.instant(Duration::from_secs(3)), (*ORIGIN + Duration::from_secs(13)).into());
    }
}
