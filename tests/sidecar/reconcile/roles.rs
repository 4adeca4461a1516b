//! Named tokens, and what each role may do.

use super::*;

const TOKENS: &str = "[admin]\ntoken_file = 'main'\n\
                      [admin.tokens.support]\nfile = 'support'\nrole = 'read'\n\
                      [admin.tokens.finance]\nvalue = 'of-finance'\nrole = 'resolve'\n\
                      [admin.tokens.on-call]\nvalue = 'of-on-call'\nrole = 'operate'\n";

fn start(gateway: &Gateway, rest: &str) -> Sidecar {
    let folder = Folder::with_config(upstream(&gateway.url(), &[TOKENS, rest].concat()));
    Sidecar::start_in(folder.with("main", "of-admin\n").with("support", "\u{feff}of-support\r\n"))
}

fn call(sidecar: &Sidecar, name: &str, start: &str) -> Message {
    Client::connect(sidecar.admin_address).call(request(start, &[&format!("Authorization: Bearer of-{name}")], ""))
}

#[test]
fn each_role_includes_the_one_before_and_the_record_and_the_log_name_the_token() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "[defaults]\nreference = { header = 'Order' }");
    gateway.once(Reply::status(500));
    assert_eq!(sidecar.call(payment("/", "order-1")).status(), 500);
    let id = call(&sidecar, "support", "GET /internal/doubts").json()["doubts"][0]["id"].as_str().unwrap().to_owned();
    let resolve = format!("POST /internal/doubts/{id}/resolve?as=made");
    for (start, statuses) in [
        (&*format!("GET /internal/doubts/{id}"), [401, 200, 200, 200, 200]),
        ("GET /internal/doubts?format=csv", [401, 200, 200, 200, 200]),
        (&resolve, [401, 403, 200, 200, 200]),
        ("POST /internal/doubts/resolve", [401, 403, 400, 400, 400]),
        (&format!("POST /internal/keys/{:032}/release", 0), [401, 403, 404, 404, 404]),
        ("POST /internal/circuit-breaker/gateway/reset", [401, 403, 403, 200, 200]),
        ("POST /internal/controls/reset?all=true", [401, 403, 403, 200, 200]),
        ("POST /internal/accept-gap", [401, 403, 403, 200, 200]),
    ] {
        let names = ["nobody", "support", "finance", "on-call", "admin"];
        assert_eq!(names.map(|name| call(&sidecar, name, start).status()), statuses, "{start}");
    }
    // No body is read for someone who may not resolve.
    let unsent_body = "POST /internal/doubts/resolve HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n";
    assert_eq!(Client::connect(sidecar.admin_address).call(unsent_body).status(), 401);
    assert_eq!(call(&sidecar, "admin", &resolve).json()["resolution"]["by"], "finance");
    let refused =
        Process::spawn(sidecar.command(&["resolve", &id, "--as", "made"]).env("BREAKERD_ADMIN_TOKEN", "of-support"));
    assert_mentions(&refused.finish().stderr, &["\"support\" has the role read", "needs the role resolve"]);

    let log = sidecar.stop().stderr;
    let used = json_lines(&log).filter(|line| line["message"] == "a control was used");
    let used: Vec<_> = used.map(|line| json!([line["action"], line["by"], line["reference"]])).collect();
    assert_eq!(used[..2], [json!(["resolve", "finance", "order-1"]), json!(["reset", "on-call", null])]);
    assert_eq!(used.last(), Some(&json!(["accept-gap", "admin", null])));
    assert!(!log.contains("of-"));
}

#[test]
fn only_a_reader_sees_tenants_ids_and_a_reload_replaces_a_token() {
    let gateway = Gateway::http();
    let sidecar = start(&gateway, "[defaults]\ntenant = { header = 'Account' }\nbreaker.cooldown = '10m'");
    let pay = |tenant: &str, order| {
        sidecar.call(charge("/", &[&format!("Account: {tenant}"), &format!("Idempotency-Key: {order}")])).status()
    };
    assert_eq!(pay("good", 0), 200);
    gateway.in_turn(vec![Reply::status(500); 5]);
    assert_eq!([1, 2, 3, 4, 5, 6].map(|order| pay("acct_7", order)), [500, 500, 500, 500, 500, 503]);
    for page in ["circuit-breaker", "circuit-breaker/gateway"] {
        assert!(call(&sidecar, "support", &format!("GET /internal/{page}")).text().contains("acct_7"));
    }
    for page in [
        "internal/circuit-breaker",
        "internal/circuit-breaker/gateway",
        "internal/outages",
        "internal/fleet",
        "metrics",
    ] {
        let response = sidecar.admin(&format!("/{page}"));
        assert_eq!((response.status(), response.text().contains("acct_7")), (200, false), "{page}");
    }
    assert_mentions(&sidecar.run(&["status"]).stdout, &["acct_7"]);

    sidecar.folder.write("support", "of-successor");
    wait_until("the new token", || call(&sidecar, "successor", "GET /internal/doubts").status() == 200);
    assert_eq!(call(&sidecar, "support", "GET /internal/doubts").status(), 401);
}
