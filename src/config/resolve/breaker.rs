//! Resolves a route's `breaker` and `retry` tables.

use crate::config::file::{Breaker, Retry};
use crate::config::problem::{Problem, refuse};
use crate::policy::breaker::{self, Auto};
use crate::policy::retry;

pub fn breaker(typed: &mut Breaker, defaults: &Breaker) -> Result<breaker::Settings, Problem> {
    let key_if_too_long = if typed.max_cooldown.is_set() { "max_cooldown" } else { "cooldown" };
    // An inherited `wait_on_silence` may be meant for other routes, so only the route's own is refused.
    let asks_to_wait = typed.wait_on_silence.value == Some(true);
    let settings = fill_breaker(typed, defaults, breaker::Settings::default());
    if matches!(settings.cooldown, Auto::Exactly(cooldown) if cooldown > settings.max_cooldown) {
        return refuse(&["breaker", key_if_too_long], "cooldown is longer than max_cooldown: raise max_cooldown");
    }
    if settings.slow_call != Some(Auto::Fitted) {
        if asks_to_wait {
            let fix = "has no effect unless slow_call is \"auto\": set that, or remove this";
            return refuse(&["breaker", "wait_on_silence"], fix);
        }
        // `check` shows what is in effect.
        typed.wait_on_silence.value = Some(false);
    }
    Ok(settings)
}

/// Fills each unset key of `typed` from `defaults`, or else from `usual`, and returns the result.
pub fn fill_breaker(typed: &mut Breaker, defaults: &Breaker, mut usual: breaker::Settings) -> breaker::Settings {
    // A cooldown from the file is also the default of `max_cooldown`, which must then be as secret as the cooldown.
    if let Some(cooldown) = typed.cooldown.inherit(&defaults.cooldown).get() {
        usual = usual.with_cooldown(cooldown);
    }
    if !typed.max_cooldown.inherit(&defaults.max_cooldown).is_set() {
        typed.max_cooldown.set_by = typed.cooldown.set_by.clone();
    }
    breaker::Settings {
        mode: typed.mode.inherit(&defaults.mode).or_set(usual.mode),
        consecutive_failures: (typed.consecutive_failures.inherit(&defaults.consecutive_failures))
            .or_set(usual.consecutive_failures),
        failure_rate: typed.failure_rate.inherit(&defaults.failure_rate).or_set(usual.failure_rate),
        window: typed.window.inherit(&defaults.window).or_set(usual.window),
        min_calls: typed.min_calls.inherit(&defaults.min_calls).or_set(usual.min_calls),
        slow_call: typed.slow_call.inherit(&defaults.slow_call).or_set(usual.slow_call),
        wait_on_silence: typed.wait_on_silence.inherit(&defaults.wait_on_silence).or_set(usual.wait_on_silence),
        shared: typed.shared.inherit(&defaults.shared).or_set(usual.shared),
        cooldown: typed.cooldown.or_set(usual.cooldown),
        max_cooldown: typed.max_cooldown.or_set(usual.max_cooldown),
        successes_to_close: (typed.successes_to_close.inherit(&defaults.successes_to_close))
            .or_set(usual.successes_to_close),
        failure_statuses: typed.failure_statuses.inherit(&defaults.failure_statuses).or_set(usual.failure_statuses),
        failure_grpc_statuses: (typed.failure_grpc_statuses.inherit(&defaults.failure_grpc_statuses))
            .or_set(usual.failure_grpc_statuses),
    }
}

pub fn retry(typed: &mut Retry, defaults: &Retry) -> Result<retry::Settings, Problem> {
    let usual = retry::Settings::default();
    let key_if_too_long = if typed.max_backoff.is_set() { "max_backoff" } else { "backoff" };
    let backoff = typed.backoff.inherit(&defaults.backoff).get().unwrap_or_default();
    match typed.max_backoff.inherit(&defaults.max_backoff).get() {
        Some(most) if backoff > most => {
            return refuse(&["retry", key_if_too_long], "backoff is longer than max_backoff: raise max_backoff");
        }
        Some(_) => {}
        // A long backoff raises the default of `max_backoff`, which must then be as secret as the backoff.
        None => typed.max_backoff.set_by = typed.backoff.set_by.clone(),
    }
    Ok(retry::Settings {
        max_attempts: typed.max_attempts.inherit(&defaults.max_attempts).or_set(usual.max_attempts),
        backoff: typed.backoff.or_set(usual.backoff),
        max_backoff: typed.max_backoff.or_set(usual.max_backoff.max(backoff)),
        budget: typed.budget.inherit(&defaults.budget).or_set(usual.budget),
        statuses: typed.statuses.inherit(&defaults.statuses).or_set(usual.statuses),
    })
}
