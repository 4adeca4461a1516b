//! `[routes.NAME.reconcile]` and `[admin.tokens.NAME]`.

use super::{URL, accepted, assert_explained, run};
use crate::support::*;

#[test]
fn a_route_overrides_the_default_handler_key_by_key_and_no_token_is_printed() {
    let printed = accepted(upstream(
        URL,
        "[admin.tokens.support]\nvalue = 'hunter2'\nrole = 'Read'\n\
         [defaults.reconcile]\nurl = ' http://LocalHost:8083/reconcile/ '\ntoken = 'hunter3'\n\
         [routes.a]\npath = '/a'\nreconcile.not_made_after = '2h'\n[routes.b]\npath = '/b'\nreconcile.url = 'off'",
    ));
    let table = |route, wait| {
        format!(
            "[routes.{route}.reconcile]\nurl = \"http://localhost:8083/reconcile/\"\ntoken = \"(hidden)\"\n\
             not_made_after = \"{wait}\"\nrate_limit = \"5/s\"\ntimeout = \"10s\"\n"
        )
    };
    let token = "[admin.tokens.support]\nvalue = \"(hidden)\"\nrole = \"read\"\n";
    assert_mentions(&printed, &[&table("a", "2h"), &table("gateway", "24h"), token]);
    assert!(!printed.contains("hunter") && !printed.contains("routes.b.reconcile"));
    accepted(printed);
}

#[test]
fn each_mistake_is_explained() {
    assert_explained(&[
        ("[defaults.reconcile]\ntoken = 'a'", 3, "defaults.reconcile.url", "is missing"),
        ("[routes.gateway.reconcile]\ntoken = 'a'", 3, "routes.gateway.reconcile.url", "is missing"),
        ("[defaults.reconcile]\nurl = 'localhost:8083'", 4, "defaults.reconcile.url", "your handler's URL"),
        ("[defaults.reconcile]\nurl = ''", 4, "defaults.reconcile.url", "your handler's URL"),
        ("[defaults.reconcile]\nurl = 'http://a/b?key=c'", 4, "defaults.reconcile.url", "in token instead"),
        ("[defaults.reconcile]\nurl = 'http://localhost:8480/r'", 4, "defaults.reconcile.url", "own address"),
        ("[defaults.reconcile]\nurl = 'http://a'\ntoken = ''", 5, "defaults.reconcile.token", "one word"),
        ("[defaults.reconcile]\nurl = 'http://a'\nca_file = 'b'", 5, "defaults.reconcile.ca_file", "https://"),
        ("[defaults.reconcile]\nnot_made_after = '30d'", 4, "defaults.reconcile.not_made_after", "too long"),
        ("[defaults]\nnot_made_after = '1h'", 4, "defaults.not_made_after", "[defaults.reconcile]"),
        ("[admin.tokens.a]\nvalue = 'b'", 3, "admin.tokens.a.role", "is missing"),
        ("[admin.tokens.a]\nrole = 'admin'", 4, "admin.tokens.a.role", "\"operate\""),
        ("[admin.tokens.a]\nrole = 'read'", 3, "admin.tokens.a", "add file or value"),
        ("[admin.tokens.a]\nrole = 'read'\nfile = 'b'", 5, "admin.tokens.a.file", "cannot be read"),
        ("[admin.tokens.a]\nrole = 'read'\nfile = 'b'\nvalue = 'c'", 6, "admin.tokens.a.value", "remove one"),
        ("[admin.tokens.repeat]\nrole = 'read'\nvalue = 'b'", 3, "admin.tokens.repeat", "rename"),
        (
            "[admin.tokens]\na = { role = 'read', value = 'c' }\nb = { role = 'operate', value = 'c' }",
            5,
            "admin.tokens.b",
            "same token",
        ),
    ]);
}

#[test]
fn they_can_be_checked_without_their_secrets() {
    let rest = "[admin.tokens.a]\nfile = 'a'\nrole = 'read'\n[admin.tokens.b]\nvalue = '${T_B}'\nrole = '${T_ROLE}'\n\
                [defaults.reconcile]\nurl = '${T_URL}'\ntoken = '${T_TOKEN}'\nca_file = 'ca.pem'";
    let check = run(&upstream(URL, rest), &["check", "--no-secrets"], &[]);
    assert_eq!((check.code, &*check.stderr), (Some(0), ""));
    assert_mentions(&check.stdout, &["admin.tokens.a.file", "T_B", "T_ROLE", "T_URL", "T_TOKEN", "reconcile.ca_file"]);
}
