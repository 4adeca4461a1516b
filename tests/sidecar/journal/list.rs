//! The list of doubts on the admin port.

use super::*;

const ROUTES: &str = "[routes.a]\npath = '/a'\n[routes.b]\npath = '/b'\n[routes.quiet]\npath = '/quiet'";

#[test]
fn it_comes_in_pages_oldest_first_and_can_be_narrowed() {
    let gateway = Gateway::http();
    gateway.always(Reply::status(500));
    let sidecar = Sidecar::start(&gateway.url(), &[NEVER_OPENS, ROUTES].concat());
    for target in ["/a", "/b", "/a", "/b", "/a"] {
        std::thread::sleep(std::time::Duration::from_millis(2));
        sidecar.post(target);
    }
    let all = doubts(&sidecar, 5);
    assert_eq!(column(&all, "route"), ["a", "b", "a", "b", "a"]);
    let (ids, times) = (column(&all, "id"), column(&all, "time"));
    for (query, chosen, next) in [
        ("limit=2", &[0, 1][..], Some(ids[1])),
        (&format!("limit=2&after={}", ids[1]), &[2, 3], Some(ids[3])),
        (&format!("limit=2&after={}", ids[3]), &[4], None),
        ("limit=5&since=24h", &[0, 1, 2, 3, 4], None),
        (&format!("since={}", times[3]), &[3, 4], None),
        (&format!("route=a&since={}&limit=1", times[1]), &[2], Some(ids[2])),
        ("route=b&limit=2", &[1, 3], None),
        ("route=quiet", &[], None),
        ("since=9000-01-01T00:00:00Z", &[], None),
    ] {
        let page = sidecar.admin(&format!("/internal/doubts?{query}")).json();
        let chosen: Value = chosen.iter().map(|&index| all[index].clone()).collect();
        assert_eq!((&page["doubts"], page["next"].as_str()), (&chosen, next), "{query}");
    }

    assert!(sidecar.reload(&upstream(&gateway.url(), "")));
    assert_eq!(sidecar.admin("/internal/doubts?route=b").json()["doubts"].as_array().unwrap().len(), 2);
}

#[test]
fn a_mistake_is_refused_and_resolves_nothing() {
    let gateway = Gateway::http();
    gateway.always(Reply::status(500));
    let sidecar = Sidecar::start(&gateway.url(), ROUTES);
    sidecar.post("/a");
    let listed = doubts(&sidecar, 1);
    for (query, status, cause) in [
        ("route=quiett", 404, "quiet"),
        ("since=24", 400, "since"),
        ("since=-1h", 400, "since"),
        ("limit=0", 400, "1 to 1000"),
        ("after=7", 400, "24 hex digits"),
        ("state=closed", 400, "open, resolved or all"),
        ("cause=timout", 400, "such as timeout"),
        ("reference=%20", 400, "empty"),
        ("offset=-1", 400, "whole number"),
        ("format=csv&limit=5", 400, "every row"),
        ("sinse=1h", 400, "the parameters are"),
    ] {
        let answer = sidecar.admin(&format!("/internal/doubts?{query}"));
        assert_eq!(answer.status(), status, "{answer:?}");
        assert_mentions(answer.text(), &[cause]);
    }
    let target = format!("/internal/doubts/{}/resolve", column(&listed, "id")[0]);
    for query in
        ["", "?as=maybe", "?as=made&as=not_made", "?as=merged", "?as=made&force=1", "?as=made&note=4242424242424242"]
    {
        assert_eq!(post(&sidecar, &format!("{target}{query}")).status(), 400);
    }
    assert_eq!(sidecar.admin(&format!("{target}?as=made")).status(), 405);
    assert_eq!(post(&sidecar, "/internal/doubts/7/resolve?as=made").status(), 404);
    assert_eq!(post(&sidecar, &format!("{target}?as=made")).status(), 200);
}

#[test]
fn it_is_guarded_like_the_controls() {
    let gateway = Gateway::http();
    let open = Sidecar::start(&gateway.url(), "");
    let folder = Folder::with_config(upstream(&gateway.url(), "[admin]\ntoken_file = 'token'"));
    let guarded = Sidecar::start_in(folder.with("token", "made-up-token-1"));
    let resolve = format!("POST /internal/doubts/{}/resolve?as=made", "0".repeat(24));
    for (start, allowed) in [
        ("GET /internal/doubts", 200),
        (&resolve, 404),
        ("POST /internal/accept-gap", 200),
        ("POST /internal/controls/reset?all=true", 200),
    ] {
        let ask = |sidecar: &Sidecar, headers| Client::connect(sidecar.admin_address).call(request(start, headers, ""));
        assert_eq!(ask(&open, &["Origin: http://shop.example"]).status(), 403, "{start}");
        assert_eq!(ask(&guarded, &[]).status(), 401, "{start}");
        assert_eq!(ask(&guarded, &["Authorization: Bearer made-up-token-1"]).status(), allowed, "{start}");
    }
    let listed = Process::spawn(guarded.command(&["doubts"]).env("BREAKERD_ADMIN_TOKEN", "made-up-token-1")).finish();
    assert_eq!(listed.stdout, "no write is in doubt\n");
}
