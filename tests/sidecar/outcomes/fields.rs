//! What is kept of a reference or a tenant, and how an operator learns that one could not be kept.

use super::*;

const CARD: &str = "4242424242424242";

fn unread(sidecar: &Sidecar, field: &str, cause: &str) -> f64 {
    sidecar.metric(&format!("breakerd_unread_fields_total{{route=\"pay\",field=\"{field}\",cause=\"{cause}\"}}"))
}

#[test]
fn a_document_or_a_card_number_reaches_no_list_log_or_journal() {
    let gateway = Gateway::http();
    let routes = "[routes.pay]\npath = '/pay'\nreference = { form = 'mensagem' }\ntenant = { form = 'shop' }";
    let config = upstream(&gateway.url(), &[NEVER_OPENS, routes].concat());
    let sidecar =
        Sidecar::start_in(Folder::with_config(format!("state_dir = 'journal'\naccess_log = 'stdout'\n{config}")));
    gateway.always(Reply::default().cut());
    let bodies = [
        format!("mensagem=%3Cpedido%3E%3Ccartao%3E{CARD}%3C/cartao%3E%3Ccvv%3E737%3C/cvv%3E%3C/pedido%3E"),
        "mensagem=%7B%22cvv%22%3A%22737%22%7D".to_owned(),
        format!("mensagem={}-{CARD}&shop={CARD}", "x".repeat(120)),
        "mensagem=1700000000000123&shop=lisbon".to_owned(),
    ];
    for body in bodies {
        assert_error(&sidecar.call(request("POST /pay", &[], body)), "connection_lost", Some("pay"));
    }

    let listed = doubts(&sidecar);
    let kept: Vec<_> = listed.iter().map(|doubt| (doubt["reference"].as_str(), doubt["tenant"].as_str())).collect();
    assert_eq!(kept, [(None, None), (None, None), (None, None), (Some("1700000000000123"), Some("lisbon"))]);
    let counts = [("reference", "document"), ("reference", "card_number"), ("tenant", "card_number")];
    assert_eq!(counts.map(|(field, cause)| unread(&sidecar, field, cause)), [2.0, 1.0, 1.0]);
    let Sidecar { process, folder, .. } = sidecar;
    process.signal(Signal::INT);
    let printed = process.finish();
    let stored = String::from_utf8_lossy(&crate::journal::stored(&folder)).into_owned();
    for text in [printed.stdout, printed.stderr, stored] {
        assert!(text.contains("lisbon") && !text.contains("4242424") && !text.contains("cvv"), "{text}");
    }
}

#[test]
fn tenants_that_were_dropped_still_have_keys_of_their_own() {
    let (gateway, sidecar) = start("[routes.pay]\npath = '/pay'\nrepeats = 'refuse'\ntenant = { header = 'Shop' }");
    let send = |shop: &str| sidecar.call(charge("/pay", &["Idempotency-Key: 1", &format!("Shop: {shop}")])).status();
    assert_eq!([send(CARD), send("5555555555554444"), send(CARD)], [200, 200, 409]);
    assert_eq!((gateway.requests().len(), unread(&sidecar, "tenant", "card_number")), (2, 3.0));
}

#[test]
fn a_value_that_was_shortened_is_marked() {
    let (gateway, sidecar) =
        start("[routes.pay]\npath = '/pay'\nreference = [{ header = 'Absent' }, { form = 'order' }]");
    gateway.always(Reply::status(500));
    for length in [128, 129] {
        assert_eq!(sidecar.call(request("POST /pay", &[], format!("order={}", "é".repeat(length)))).status(), 500);
    }
    let references: Vec<_> = doubts(&sidecar).iter().map(|doubt| doubt["reference"].clone()).collect();
    assert_eq!(references, ["é".repeat(128), "é".repeat(127) + "…"]);
}

#[test]
fn a_reference_that_cannot_be_read_is_counted_and_warned_of_once() {
    let routes = "[routes.pay]\npath = '/pay'\nreference = [{ form = 'INVNUM' }, { xml = 'pedido/numero' }]";
    let (_gateway, sidecar) = start(routes);
    for body in
        ["TRXTYPE[1]=S&INVNUM[4]=9998", "mensagem=%3Cpedido%3E%3Cnumero%3E1%3C/numero%3E%3C/pedido%3E", "INVNUM=9998"]
    {
        assert_eq!(sidecar.call(request("POST /pay", &[], body)).status(), 200);
    }
    assert_eq!(sidecar.call(get("/pay")).status(), 200);
    assert_eq!(unread(&sidecar, "reference", "missing"), 2.0);
    assert_eq!(sidecar.stop().stderr.matches("lacks the field").count(), 1);
}

#[test]
fn large_bodies_of_every_kind_have_their_fields_read_on_threads_that_then_end() {
    let fields = "[{ json = '/id' }, { xml = 'order/id' }, { form = 'id' }]";
    let (gateway, sidecar) =
        start(&format!("[routes.pay]\npath = '/pay'\nrepeats = 'refuse'\nidempotency_key = {fields}"));
    let json = |id: u8| format!("{{\"items\": [{}1], \"id\": {id}}}", "1,".repeat(500_000));
    let xml = |id: u8| format!("<order>{}<id>{id}</id></order>", "<item/>".repeat(140_000));
    let large = [
        request("POST /pay", &[], json(0)),
        request("POST /pay", &[], xml(1)),
        request("POST /pay", &[], format!("{}id=2", "a=1&".repeat(250_000))),
        request(
            "POST /pay",
            &["Content-Type: multipart/related; boundary=b"],
            format!("--b\r\n\r\n{}\r\n--b--", xml(3)),
        ),
        request("POST /pay", &["Content-Encoding: gzip"], crate::answer_rules::gzip(&json(4))),
    ];
    for mut client in large.map(|request| sidecar.begin(request)) {
        assert_eq!(client.answer().status(), 200);
    }
    for id in 0..5 {
        assert_error(&sidecar.call(request("POST /pay", &[], format!("id={id}"))), "duplicate", Some("pay"));
    }
    assert_eq!(gateway.requests().len(), 5);
    wait_until("the parsers' threads to end", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", sidecar.process.id())).unwrap();
        !threads.flatten().any(|thread| std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"fields\n"))
    });
}
