//! Which route a request takes, and that routes don't share their fate.

use crate::support::*;

#[test]
fn the_most_specific_route_wins_whatever_the_order_in_the_file() {
    let mut routes = [
        "pay = { path = '/pay' }",
        "pay_post = { path = '/pay', methods = ['post', 'Put'] }",
        "one = { path = '/pay/{id}' }",
        "one_delete = { path = '/pay/{id}', methods = ['DELETE'] }",
        "search = { path = '/pay/search' }",
        "refund = { path = '/pay/{id}/refund' }",
        "any_capture = { path = '/{kind}/7/capture' }",
        "only_get = { path = '/pay/search/deep', methods = ['GET'] }",
        "intent = { path = '/intents', exact = true }",
        "below_intent = { path = '/intents', methods = ['POST'] }",
        "intent_put = { path = '/intents', exact = true, methods = ['PUT'] }",
        "cancel = { path = '/intents/{id}/cancel', exact = true }",
        "any_eight = { path = '/{kind}/8', exact = true }",
        "accent = { path = '/cobrança' }",
    ];
    let cases = [
        ("GET /pay", "pay"),
        ("GET /pay/", "pay"),
        ("GET /pay?next=/a/b", "pay"),
        ("GET /p%61y", "pay"),
        ("POST /pay", "pay_post"),
        ("PUT /pay", "pay_post"),
        ("POST /pay/7", "one"),
        ("GET /pay/7/other/deeper", "one"),
        ("GET /pay/7%2Frefund", "one"),
        ("DELETE /pay/7", "one_delete"),
        ("DELETE /pay/search", "search"),
        ("GET /pay/search/deep", "only_get"),
        ("POST /pay/search/deep", "search"),
        ("POST /pay/search/refund", "refund"),
        ("POST /pay/7/capture", "any_capture"),
        ("GET /cobran%C3%A7a/1", "accent"),
        ("POST /intents", "intent"),
        ("POST //intents/?expand=/a", "intent"),
        ("PUT /intents", "intent_put"),
        ("POST /intents/7", "below_intent"),
        ("GET /intents/7", "gateway"),
        ("POST /intents/7/cancel", "cancel"),
        ("POST /intents/7/cancel/more", "below_intent"),
        ("POST /intents/8", "any_eight"),
        ("POST /pay/8", "one"),
        ("GET /payouts", "gateway"),
        ("GET /PAY", "gateway"),
        ("GET /", "gateway"),
    ];
    let gateway = Gateway::http();
    for _ in 0..2 {
        routes.reverse();
        let sidecar = Sidecar::start(&gateway.url(), &format!("[routes]\n{}", routes.join("\n")));
        for (start, route) in cases {
            let [before, ..] = sidecar.counts(route);
            sidecar.call(request(start, &[], ""));
            assert_eq!(sidecar.counts(route)[0], before + 1, "{start} should take {route}");
        }
    }
}

#[test]
fn a_route_is_implied_only_where_none_matches_everything() {
    let port = Port::reserve();
    let cases: [(_, &[&str]); 4] = [
        ("", &["gateway"]),
        ("[routes.root]\npath = '/'\nexact = true", &["gateway", "root"]),
        ("[routes.all]", &["all"]),
        ("[routes.posts]\nmethods = ['POST']", &["gateway", "posts"]),
    ];
    for (routes, names) in cases {
        let all = Sidecar::start(&port.url(), routes).admin("/internal/circuit-breaker").json();
        assert_eq!(all["routes"].as_object().unwrap().keys().collect::<Vec<_>>(), names);
    }
}

#[test]
fn routes_to_one_gateway_fail_apart() {
    let gateway = Gateway::http();
    gateway.on_request(|request| Reply::status(if request.target() == "/refunds" { 500 } else { 200 }));
    let routes = "[defaults.breaker]\nconsecutive_failures = 2\ncooldown = '1h'\n\
                  [routes]\nrefund.path = '/refunds'\ncharge.path = '/charges'";
    let sidecar = Sidecar::start(&gateway.url(), routes);
    let mut client = sidecar.connect();
    for refund_status in [500, 500, 503, 503] {
        assert_eq!(client.call(request("POST /refunds", &[], "a=1")).status(), refund_status);
        assert_eq!(client.call(request("POST /charges", &[], "a=1")).status(), 200);
    }
    assert_error(&sidecar.post("/refunds"), "circuit_open", Some("refund"));
    assert_eq!(sidecar.counts("charge"), [4, 0, 0, 0]);
    assert_eq!(sidecar.counts("refund"), [0, 2, 0, 3]);
}

#[test]
fn with_several_upstreams_a_request_goes_only_where_a_route_sends_it() {
    let (cards, pix) = (Gateway::http(), Gateway::http());
    let config = format!(
        "upstreams.cards.url = '{}'\nupstreams.pix.url = '{}'\n\
         routes.charge = {{ upstream = 'cards', path = '/charges' }}\nroutes.cob = {{ upstream = 'pix', path = '/cob' }}",
        cards.url(),
        pix.url()
    );
    let sidecar = Sidecar::start_in(Folder::with_config(config));
    for target in ["/charges/1", "/cob/1", "/charges/2"] {
        assert_eq!(sidecar.post(target).status(), 200);
    }
    assert_error(&sidecar.post("/other"), "no_route", None);
    assert_eq!(cards.targets(), ["/charges/1", "/charges/2"]);
    assert_eq!(pix.targets(), ["/cob/1"]);
}

#[test]
fn a_route_overrides_the_defaults_key_by_key() {
    let gateway = Gateway::http();
    gateway.always(Reply::status(500));
    let routes = "[defaults]\nmax_request_body = 10\nbreaker = { consecutive_failures = 1, cooldown = '1h' }\n\
                  [routes.patient]\npath = '/patient'\nbreaker.consecutive_failures = 2";
    let sidecar = Sidecar::start(&gateway.url(), routes);
    assert_error(&sidecar.call(request("POST /patient", &[], [0; 11])), "body_too_large", Some("patient"));
    assert_eq!(["/other"; 2].map(|target| sidecar.post(target).status()), [500, 503]);
    assert_eq!(["/patient"; 3].map(|target| sidecar.post(target).status()), [500, 500, 503]);
    assert!(sidecar.route("patient")["retry_in_ms"].as_u64().unwrap() > 3_000_000);
}

#[test]
fn a_condition_breaks_ties_and_an_ambiguous_request_gets_no_route() {
    let mut routes = [
        "ws = { path = '/ws' }",
        "query = { path = '/ws', read_only = true, when = { header = 'SOAPAction', contains = 'Query' } }",
        "refund = { path = '/ws', when = { header = 'SOAPAction', equals = ['urn:Refund', 'urn:QueryAndRefund'] } }",
        "put = { path = '/ws', methods = ['PUT'] }",
        "deep = { path = '/ws/deep' }",
        "void = { path = '/ws/v2', when = { query = 'op', equals = 'void it' } }",
        "search = { read_only = true, when = { header = 'Action', equals = 'Search' } }",
    ];
    let cases: [(_, &[&str], _); 18] = [
        ("POST /ws", &[], Some("ws")),
        ("POST /ws", &["SOAPAction: \"urn:Query\""], Some("query")),
        ("POST /ws", &["soapaction: Query", "SOAPAction: QueryAgain"], Some("query")),
        ("POST /ws", &["SOAPAction: urn:query"], Some("ws")),
        ("POST /ws", &["SOAPAction: urn:Refund"], Some("refund")),
        ("POST /ws", &["SOAPAction: \"urn:Refund\""], Some("refund")),
        ("POST /ws", &["SOAPAction: urn:Refunds"], Some("ws")),
        ("PUT /ws", &["SOAPAction: Query"], Some("put")),
        ("POST /ws/deep", &["SOAPAction: urn:QueryAndRefund"], Some("deep")),
        ("POST /ws/v2?a=1&op=void+it", &["SOAPAction: Query"], Some("void")),
        ("POST /ws/v2?op=sale", &["SOAPAction: Query"], Some("query")),
        ("POST /other", &["Action: Search"], Some("search")),
        ("POST /other", &["Action: Sale"], Some("gateway")),
        ("POST /ws", &["SOAPAction: urn:QueryAndRefund"], None),
        ("POST /ws", &["SOAPAction: Query", "SOAPAction: Sale"], None),
        ("POST /ws", &["SOAPAction: Sale", "SOAPAction: Query"], None),
        ("POST /ws", &["SOAPAction: Sale, Query"], None),
        ("POST /ws/v2?op=void+it&op=sale", &[], None),
    ];
    for _ in 0..2 {
        routes.reverse();
        let gateway = Gateway::http();
        let sidecar = Sidecar::start(&gateway.url(), &format!("[routes]\n{}", routes.join("\n")));
        for (start, headers, route) in cases {
            let before = route.map(|route| sidecar.counts(route)[0]);
            let response = sidecar.call(request(start, headers, ""));
            match route.zip(before) {
                Some((route, before)) => assert_eq!(sidecar.counts(route)[0], before + 1, "{start} {headers:?}"),
                None => _ = assert_error(&response, "no_route", None),
            }
        }
        assert_eq!(gateway.requests().len(), cases.iter().filter(|(_, _, route)| route.is_some()).count());
    }
}

#[test]
fn a_reload_changes_a_condition() {
    let gateway = Gateway::http();
    let routes = |action| format!("[routes.query]\nwhen = {{ header = 'Action', equals = '{action}' }}");
    let sidecar = Sidecar::start(&gateway.url(), &routes("Query"));
    let search = || sidecar.call(request("POST /", &["Action: Search"], "")).status();
    assert_eq!((search(), sidecar.counts("query")[0]), (200, 0));
    assert!(sidecar.reload(&upstream(&gateway.url(), &routes("Search"))));
    assert_eq!((search(), sidecar.counts("query")[0]), (200, 1));
}
