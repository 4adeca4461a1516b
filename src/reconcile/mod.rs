//! Ends doubts by asking the service. breakerd holds no gateway credentials, so the service's handler looks each payment up.
//!
//! `scheduler` decides what is POSTed next, `check` makes one POST and acts on the answer, and `handler` is the HTTP
//! client. All of it runs on the main thread, so no payment waits for a handler. The rules are in `policy::reconcile`.

mod check;
mod handler;
mod recovery;
mod scheduler;

pub use scheduler::{MOST_POSTS, run};
