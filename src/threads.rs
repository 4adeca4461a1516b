//! Threads and tasks that the process can't work without. If one panics, the process exits, so that it is restarted.

use std::io;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The log is written in the background, and needs this long to show why the process exits.
const TIME_TO_LOG: Duration = Duration::from_millis(50);

/// A guard that ends the process if the code that holds it panics. The text names that code in the log.
pub struct ExitOnPanic(pub String);

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            tracing::error!(thread = self.0, "a vital thread has died, so breakerd exits");
            thread::sleep(TIME_TO_LOG);
            std::process::exit(1);
        }
    }
}

/// Starts a named thread whose panic ends the process.
pub fn spawn_vital(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let guard = ExitOnPanic(name.to_owned());
    thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _guard = guard;
        work();
    })
}

#[cfg(test)]
mod tests {
    /// The test runs itself again as a child process, in which the thread dies.
    #[test]
    fn the_death_of_a_vital_thread_is_logged_and_ends_the_process() {
        if std::env::var_os("IS_CHILD").is_some() {
            let _log = crate::telemetry::log::start(tracing::Level::INFO.into());
            let _ = super::spawn_vital("journal", || panic!()).unwrap().join();
            return;
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg("the_death_of_a_vital_thread").env("IS_CHILD", "1").output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(r#"so breakerd exits","thread":"journal""#));
    }
}
