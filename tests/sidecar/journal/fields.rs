//! Keys, references and tenants that a route names.

use super::*;

#[test]
fn a_key_in_a_path_a_query_or_a_body_is_remembered() {
    let gateway = Gateway::http();
    let places = [
        ("cob", "{ path = 'txid' }", "PUT /cob/#", "{}"),
        ("query", "{ query = 'key' }", "POST /query/x?a=1&key=#", ""),
        ("header", "{ header = 'Order' }", "POST /header/x", ""),
        ("json", "{ json = '/order/key' }", "POST /json/x", r##"{"order":{"key":"#"}}"##),
        ("form", "{ form = 'order[key]' }", "POST /form/x", "a=1&order%5Bkey%5D=#"),
        ("xml", "{ xml = 'sale/key' }", "POST /xml/x", "<s:sale xmlns:s='urn:s'><s:key>#</s:key></s:sale>"),
    ];
    let routes = places.map(|(name, field, ..)| {
        format!(
            "[routes.{name}]\npath = '/{name}/{{txid}}'\nstrip_prefix = {}\nidempotency_key = {field}\n",
            name == "query"
        )
    });
    let sidecar = Sidecar::start(&gateway.url(), &format!("key_lifetime = '24h'\n{}", routes.concat()));
    let send = |start: &str, body: &str, key: String| {
        sidecar.call(request(&start.replace('#', &key), &[&format!("Order: {key}")], body.replace('#', &key)))
    };
    gateway.always(Reply::default().reset());
    for (name, _, start, body) in places {
        assert_error(&send(start, body, format!("sent-{name}")), "connection_lost", Some(name));
        assert_eq!(gateway.last_request().text(), body.replace('#', &format!("sent-{name}")));
    }
    assert_eq!(gateway.requests().len(), places.len(), "a key is no reason to send again");
    hold_all(&sidecar);
    for (name, _, start, body) in places {
        assert_error(&send(start, body, format!("sent-{name}")), "sent_before", Some(name));
        assert_error(&send(start, body, format!("fresh-{name}")), "circuit_open", Some(name));
    }

    assert_eq!(post(&sidecar, "/internal/controls/reset?all=true").status(), 200);
    gateway.always(Reply::status(201));
    send("PUT /cob/#", "{}", "sent%2Dcob".to_owned());
    assert!(!column(&doubts(&sidecar, places.len() - 1), "route").contains(&"cob"));
}

#[test]
fn the_reference_and_the_tenant_are_in_both_logs_and_cut_to_128_characters() {
    let gateway = Gateway::http();
    let config =
        upstream(&gateway.url(), "[routes.all]\nreference = { json = '/order' }\ntenant = { header = 'Shop' }");
    let sidecar = Sidecar::start_in(Folder::with_config(format!("access_log = 'stdout'\n{config}")));
    gateway.once(Reply::default().reset());
    sidecar.call(request("POST /", &["Shop: \"s1\""], format!(r#"{{"order":"\n{}"}}"#, "ç".repeat(200))));
    let access = wait_for("the access log", || json_lines(&sidecar.process.stdout()).next());
    for entry in [access, sidecar.wait_for_log("reconcile"), doubts(&sidecar, 1).remove(0)] {
        assert_eq!(entry["reference"], format!("\n{}…", "ç".repeat(126)));
        assert_eq!(entry["tenant"], "\"s1\"");
    }
}
