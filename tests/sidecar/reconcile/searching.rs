//! Finding doubts among many.

use super::*;

#[test]
fn a_search_finds_exactly_what_matches_on_any_page() {
    let rig = Rig::without_handler();
    let mut caller = rig.sidecar.connect();
    rig.gateway.always(Reply::status(500));
    // A search takes the store's lock anew after each thousand.
    for order in 0..2100 {
        assert_eq!(caller.call(payment("/relay", &order.to_string())).status(), 500);
    }
    rig.gateway.always(Reply::status(409));
    let long = "ç".repeat(200);
    assert_eq!(["1999", "=1+1", &long].map(|order| rig.pay("/relay/other", order)), ["409"; 3]);
    let all = rig.sidecar.list_doubts();
    let every_other: Vec<_> = all[..2100].iter().skip(1).step_by(2).map(|row| row["id"].as_str().unwrap()).collect();
    assert_eq!(
        rig.sidecar.run(&[&["resolve", "--as", "made", "--note", "@sum"], &every_other[..]].concat()).code,
        Some(0)
    );

    let count = |query: &str| {
        let total = rig.sidecar.admin(&format!("/internal/doubts?limit=1&{query}")).json()["total"].take();
        assert_eq!(total, rig.sidecar.find_doubts(query).len());
        total
    };
    for (query, total) in [
        ("", 1053),
        ("state=resolved", 1050),
        ("state=all&route=relay", 2103),
        ("state=all&route=refuse", 0),
        ("cause=key_in_use", 3),
        ("reference=1999", 1),
        ("reference=+1999+&state=all", 2),
        ("reference=1999&state=all&cause=failure", 1),
        ("reference=19999&state=all", 0),
        (&format!("reference={}", "%C3%A7".repeat(200)), 1),
    ] {
        assert_eq!(count(query), total, "{query}");
    }
    let page = rig.sidecar.admin("/internal/doubts?state=all&offset=1999&limit=2").json();
    assert_eq!([&page["doubts"][0]["id"], &page["next"]], [&all[1999]["id"], &all[2000]["id"]]);

    let sheet = rig.sidecar.admin("/internal/doubts?state=all&format=csv");
    let printed = rig.sidecar.run(&["doubts", "--state", "all", "--csv"]).stdout;
    assert_eq!((sheet.text().strip_prefix('\u{feff}'), printed.lines().count()), (Some(&*printed), 2104));
    assert_mentions(&printed, &[",'=1+1,", ",resolved,made,local,", ",'@sum,"]);
    let found = rig.sidecar.run(&["doubts", "--reference", "1999", "--state", "all"]).stdout;
    assert_eq!((found.lines().count(), found.contains("RESOLVED AS")), (3, true), "{found}");
    assert_mentions(&rig.sidecar.run(&["doubts", "--reference", "1"]).stdout, &["--state all"]);
}
