//! The configuration file, through `check`: what is accepted, and how a mistake is explained.

use crate::support::*;

const URL: &str = "http://127.0.0.1:8490";

const CLEAN: &str = r#"[upstreams.gateway]
url = "http://127.0.0.1:8490"

[routes."cobrança"]
path = "/cobrança"
methods = ["POST"]
timeout = "90s"
max_request_body = "2MiB"

[routes."cobrança".breaker]
consecutive_failures = 7
failure_rate = 0.5
cooldown = "1500ms"
"#;

#[track_caller]
fn accepted(config: impl AsRef<[u8]>) -> String {
    let check = Folder::with_config(config).run(&["check"]);
    assert_eq!((check.code, &*check.stderr), (Some(0), ""));
    check.stdout
}

#[track_caller]
fn refused(config: impl AsRef<[u8]>) -> String {
    let check = Folder::with_config(config).run(&["check"]);
    assert_eq!((check.code, &*check.stdout), (Some(2), ""), "{}", check.stderr);
    check.stderr
}

#[test]
fn check_prints_each_routes_effective_settings() {
    assert_mentions(&accepted(CLEAN), &[URL, "/cobrança", "POST", "90s", "2MiB", "1.5s", "60s", "16MiB"]);
}

#[test]
fn the_shipped_file_is_valid() {
    assert_mentions(&accepted(include_str!("../../proxy.toml")), &["charge", "refund", "lookup"]);
}

#[test]
fn other_spellings_of_a_file_read_the_same() {
    let expected = accepted(CLEAN);
    let spellings = [
        ("[upstreams", "\u{feff}[upstreams"),
        ("\n", "\r\n"),
        ("\n", " \t# ação\n"),
        ("ç", "c\u{327}"),
        ("\"", "'"),
        ("90s", "1m30s"),
        ("90s", "1.5m"),
        ("90s", "90 seconds"),
        ("90s", " 90000 MS "),
        ("1500ms", "1.5s"),
        ("1500ms", "1,5 s"),
        ("2MiB", "2048 kib"),
        ("\"2MiB\"", "2097152"),
        ("[\"POST\"]", "\"post\""),
        ("0.5", "\"50%\""),
        ("= 7", "= \"7\""),
        (URL, "HTTP://127.0.0.1:8490/"),
    ];
    for (clean, other) in spellings {
        assert!(CLEAN.contains(clean));
        assert_eq!(accepted(CLEAN.replace(clean, other)), expected, "{other:?}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_file_line_key_and_mend() {
    // The upstream takes lines 1 and 2.
    let mistakes = [
        ("conect_timeout = '1s'", 3, "upstreams.gateway.conect_timeout", "did you mean `connect_timeout`"),
        ("ca_file = 'ca.pem'", 3, "upstreams.gateway.ca_file", "use https://"),
        ("[route.a]", 3, "route", "did you mean `routes`"),
        ("[[routes]]", 3, "routes", "single brackets"),
        ("[routes.'a/b']", 3, "routes.\"a/b\"", "rename"),
        ("[routes.a]\ntimeout = 30", 4, "routes.a.timeout", "\"30s\""),
        ("[routes.a]\ntimeout = 30s", 4, "timeout", "in quotes"),
        ("[routes.a]\ntimeout = “30s”", 4, "timeout", "curly quotes"),
        ("[routes.a]\ntimeout = '0s'", 4, "routes.a.timeout", "\"1ms\""),
        ("[routes.a]\ncooldown = '1s'", 4, "routes.a.cooldown", "[routes.NAME.breaker]"),
        ("[routes.a]\nmax_request_body = 'big'", 4, "routes.a.max_request_body", "\"10MB\""),
        ("[routes.a]\nupstream = 'gatway'", 4, "routes.a.upstream", "did you mean \"gateway\""),
        ("[routes.a]\nmethods = ['PSOT']", 4, "routes.a.methods", "did you mean \"POST\""),
        ("[routes.a]\npath = 'v1'", 4, "routes.a.path", "\"/v1\""),
        ("[routes.a]\npath = '/v1/*'", 4, "routes.a.path", "{name}"),
        ("[routes.a]\npath = '/{x}'\n[routes.b]\npath = '/{y}/'", 6, "routes.b.path", "ties with route \"a\""),
        ("[routes.a]\nmethods = ['GET', 'PUT']\n[routes.b]\nmethods = ['put']", 5, "routes.b", "for PUT"),
        ("[defaults]\npath = '/v1'", 4, "defaults.path", "[routes.NAME]"),
        ("[defaults.breaker]\nfailure_rate = 50", 4, "defaults.breaker.failure_rate", "0.5 is 50%"),
        ("[defaults.breaker]\nconsecutive_failures = 0", 4, "defaults.breaker.consecutive_failures", "from 1"),
        ("[defaults.breaker]\nfailure_statuses = [200]", 4, "defaults.breaker.failure_statuses", "\"5xx\""),
        ("[defaults.breaker]\ncooldown = '9s'\nmax_cooldown = '1s'", 5, "max_cooldown", "raise max_cooldown"),
        ("[admin]\nlisten = '8481'", 4, "admin.listen", "an IP address and a port"),
        ("[upstreams.other]", 3, "upstreams.other.url", "add url ="),
        ("[upstreams.other]\nurl = 'localhost'", 4, "upstreams.other.url", "https://"),
        ("[upstreams.other]\nurl = 'https://localhost'\nca_file = 'no.pem'", 5, "other.ca_file", "no.pem"),
        ("[upstreams.other]\nurl = 'http://localhost'\n[routes.a]", 5, "routes.a.upstream", "\"gateway\", \"other\""),
        ("[upstreams.other]\nurl = 'http://localhost'\n[routes.a]\nupstream = 'gateway'", 3, "other", "add a route"),
    ];
    for (rest, line, key, mend) in mistakes {
        assert_mentions(&refused(upstream(URL, rest)), &[&format!("proxy.toml: line {line}: "), key, mend]);
    }
}

#[test]
fn a_mistake_keeps_its_line_behind_a_byte_order_mark_crlf_and_accents() {
    let wrong = CLEAN.replace("cooldown", "coldown");
    assert_mentions(&refused(&wrong), &["line 13"]);
    assert_eq!(refused(format!("\u{feff}{}", wrong.replace('\n', "\r\n"))), refused(wrong));
}

#[test]
fn a_file_that_is_empty_missing_or_not_utf_8_is_explained() {
    assert_mentions(&refused(""), &["proxy.toml", "[upstreams.gateway]"]);
    let latin_1: Vec<u8> = CLEAN.chars().map(|letter| letter as u8).collect();
    assert_mentions(&refused(latin_1), &["proxy.toml: line 4", "UTF-8"]);
    let missing = Folder::empty().run(&["check"]);
    assert_eq!(missing.code, Some(2));
    assert_mentions(&missing.stderr, &["proxy.toml"]);
}

#[test]
fn credentials_in_the_file_are_never_printed() {
    let lines = [
        "url = 'https://user:hunter2@localhost'",
        "url = 'https://hunter2@localhost'",
        "url = 'https://localhost/?key=hunter2'",
        "url = 'ftp://user:hunter2@localhost'",
        "url = https://user:hunter2@localhost",
        "url = 'https://user:hunter2@localhost",
        "url = ['https://user:hunter2@localhost']",
        "uri = 'https://user:hunter2@localhost'",
        "connect_timeout = 'https://user:hunter2@localhost'",
        "api_key = 'hunter2'",
    ];
    for line in lines {
        let message = refused(format!("[upstreams.gateway]\n{line}"));
        assert!(message.contains("line 2") && !message.contains("hunter2"), "{message}");
    }
    assert!(!refused("upstreams.gateway = 'https://user:hunter2@localhost'").contains("hunter2"));
}
