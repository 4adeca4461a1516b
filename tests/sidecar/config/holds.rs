//! `[[holds]]`.

use super::{URL, accepted, assert_explained, refused};
use crate::support::*;

/// Returns a hold that takes four lines, followed by the lines of `rest`.
fn hold(target: &str, from: u32, until: u32, rest: &str) -> String {
    format!("[[holds]]\n{target}\nfrom = {from}-03-07T02:00:00-03:00\nuntil = '{until}-03-07 05:00Z'\n{rest}")
}

#[test]
fn holds_are_printed_in_utc_and_past_ones_are_marked() {
    let past = hold("upstream = 'gateway'", 2001, 2002, "reason = 'manutenção \"A\"'\n");
    let coming = hold("routes = ['a', 'gateway']", 2002, 9001, "state = 'closed'\n");
    let printed = accepted(upstream(URL, &format!("{past}{coming}[routes.a]\npath = '/a'")));
    let holds: Vec<_> = printed.split("[[holds]]").skip(1).collect();
    assert_mentions(holds[0], &["# past", "\"open\"", "from = 2001-03-07T05:00:00Z", "manutenção"]);
    assert_mentions(holds[1], &["[\"a\", \"gateway\"]", "\"closed\"", "until = 9001-03-07T05:00:00Z"]);
    assert!(!holds[1].contains("past"));
    assert_mentions(&accepted(&printed), &holds);
}

#[test]
fn only_holds_of_different_states_on_one_route_cannot_overlap() {
    let with = |second: &str, state: &str| {
        let holds = hold(second, 2003, 2004, state) + &hold("routes = 'gateway'", 2001, 2005, "");
        upstream(URL, &format!("{holds}[routes.a]\npath = '/a'"))
    };
    accepted(with("upstream = 'gateway'", ""));
    accepted(with("routes = 'a'", "state = 'closed'\n"));
    // The upstream covers its implied route.
    let message = refused(with("upstream = 'gateway'", "state = 'closed'\n"));
    assert_mentions(&message, &["line 5: holds.from", "overlaps", "\"gateway\""]);
}

#[test]
fn a_mistake_is_explained_at_its_own_hold() {
    let good = hold("upstream = 'gateway'", 2001, 2002, "");
    let second = |from: &str, to: &str| good.clone() + &good.replace(from, to);
    assert_explained(&[
        (&second("-03:00", ""), 9, "holds.from", "offset"),
        (&second("T02:00:00-03:00", ""), 9, "holds.from", "offset"),
        (&second("05:00Z", "05:00"), 10, "holds.until", "offset"),
        (&second("2002", "2001"), 10, "holds.until", "later than from"),
        (&second("until", "# until"), 7, "holds.until", "missing"),
        (&second("until", "untill"), 10, "holds.untill", "`until`"),
        (&second("gateway", "gatway"), 8, "holds.upstream", "did you mean \"gateway\""),
        (&second("upstream = 'gateway'", "routes = 'charge'"), 8, "holds.routes", "no such route"),
        (&second("upstream = 'gateway'", "routes = []"), 8, "holds.routes", "name a route"),
        (&second("upstream = 'gateway'", ""), 7, "holds.routes", "missing"),
        (&format!("{good}routes = 'gateway'"), 7, "holds.routes", "remove one"),
        (&format!("{good}state = 'half_open'"), 7, "holds.state", "\"closed\""),
        (&format!("{good}reason = \"a\\nb\""), 7, "holds.reason", "one line"),
        (&format!("{good}reason = '{}'", "ç".repeat(201)), 7, "holds.reason", "200"),
        (&good.replace("[[holds]]", "[holds]"), 3, "holds", "[[holds]]"),
        (&good.repeat(101), 405, "holds", "at most 100"),
    ]);
}
