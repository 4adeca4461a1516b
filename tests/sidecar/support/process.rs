//! Runs the built binary in a folder of its own, and collects what it prints.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::wait_for;

/// A temporary working directory.
pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A folder with this as its proxy.toml.
    pub fn with_config(contents: impl AsRef<[u8]>) -> Self {
        Self::empty().with("proxy.toml", contents)
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The binary, to be run here with none of the developer's own settings.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_breakerd"));
        command.args(arguments).current_dir(self.path());
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("BREAKERD_")) {
            command.env_remove(name);
        }
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Finished {
        Process::spawn(&mut self.command(arguments)).finish()
    }
}

#[derive(Debug, PartialEq)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A running program. It is killed when dropped, and its output is shown if the test is failing.
pub struct Process {
    child: Child,
    stdout: Pipe,
    stderr: Pipe,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) = (Pipe::drain(child.stdout.take().unwrap()), Pipe::drain(child.stderr.take().unwrap()));
        Self { child, stdout, stderr }
    }

    /// The whole lines printed so far.
    pub fn stdout(&self) -> String {
        self.stdout.text.lock().clone()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text.lock().clone()
    }

    /// It has ended, and all its output has been read.
    pub fn has_ended(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let status = wait_for("the program to end", || self.child.try_wait().unwrap().filter(|_| self.has_ended()));
        Finished { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if thread::panicking() {
            eprintln!("--- breakerd printed:\n{}{}", self.stdout(), self.stderr());
        }
    }
}

struct Pipe {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Pipe {
    fn drain(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let sink = text.clone();
        let lines = BufReader::new(pipe).lines();
        Self {
            text,
            reader: thread::spawn(move || lines.for_each(|line| sink.lock().push_str(&(line.unwrap() + "\n")))),
        }
    }
}
