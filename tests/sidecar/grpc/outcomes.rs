//! Which of a server's statuses leave a doubt, and what a retry tells the server of its deadline.

use super::*;

#[test]
fn each_status_that_a_client_must_reconcile_is_listed() {
    let routes =
        "[routes.pay]\npath = '/pay.Ledger'\nbreaker.failure_grpc_statuses = [14]\nreference = { header = 'code' }";
    let (gateway, sidecar, caller) = start(&[NEVER_OPENS, routes].concat());
    for code in 0..17 {
        let call = begin(&caller, PAY, &[&format!("code: {code}")]);
        answer_trailers_only(&gateway.next_whole(), code);
        assert_eq!(status(&call.whole()), Some(code));
    }
    let list = sidecar.admin("/internal/doubts").json();
    let listed: Vec<_> = list["doubts"].as_array().unwrap().iter().map(|doubt| &doubt["reference"]).collect();
    assert_eq!(listed, ["1", "2", "4", "6", "8", "10", "13", "14", "15"]);
}

#[test]
fn a_retry_has_only_the_time_that_is_left() {
    let (gateway, _sidecar, caller) = start("[routes.pay]\npath = '/pay.Ledger'\nread_only = true");
    let call = begin(&caller, PAY, &["grpc-timeout: 100S"]);
    let first = gateway.next_whole();
    std::thread::sleep(std::time::Duration::from_millis(300));
    answer_trailers_only(&first, 14);

    let second = gateway.next_whole();
    let left: u32 = second.head().header("grpc-timeout").unwrap().strip_suffix('m').unwrap().parse().unwrap();
    assert!((60_000..=99_700).contains(&left), "{left}");
    answer(&second, 0);
    assert_eq!(status(&call.whole()), Some(0));
}
