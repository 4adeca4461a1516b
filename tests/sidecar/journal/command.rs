//! `breakerd doubts` and `breakerd resolve`.

use serde_json::json;

use super::*;

fn in_doubt(references: &[&str]) -> Sidecar {
    let gateway = Gateway::http();
    gateway.always(Reply::status(500));
    let sidecar =
        Sidecar::start(&gateway.url(), &[NEVER_OPENS, "[routes.all]\nreference = { json = '/order' }"].concat());
    let mut client = sidecar.connect();
    for reference in references {
        client.call(request("POST /", &[], json!({ "order": reference }).to_string()));
    }
    sidecar
}

#[test]
fn the_table_and_the_json_have_every_page() {
    let sidecar = in_doubt(&["order\n\u{1b}[2J\u{202e}a\u{2067}"; 1001]);
    let table = sidecar.run(&["doubts", "--since", "1h", "--route", "all"]).stdout;
    assert_eq!(table.lines().count(), 1002);
    assert_mentions(&table, &["ID  ", "REFERENCE", "failure", "500", "order\u{fffd}\u{fffd}[2J\u{fffd}a\u{fffd}"]);
    let page: Value = serde_json::from_str(&sidecar.run(&["doubts", "--json"]).stdout).unwrap();
    let listed = page["doubts"].as_array().unwrap();
    assert!(listed.len() == 1001 && column(listed, "id").is_sorted_by(|earlier, later| earlier < later));
    assert_eq!(listed[1000]["reference"], "order\n\u{1b}[2J\u{202e}a\u{2067}");
}

#[test]
fn the_csvs_cells_stay_text() {
    let marked = [
        "=1+1",
        " +A1",
        "-A1",
        "@SUM(A1)",
        "＝A1",
        "'a",
        "0012",
        "1234567890123456",
        "1e5",
        "12/2026",
        "2027-03",
        "1,500",
        "1.5",
        "12:30",
        "50%",
        "TRUE",
    ];
    let plain = ["order-17", "17", "cobrança, \"A\""];
    let sidecar = in_doubt(&[&marked[..], &plain, &["a\r\n=b\u{1b}"]].concat());
    let printed = sidecar.run(&["doubts", "--csv"]).stdout;
    let mut sheet = csv::Reader::from_reader(printed.as_bytes());
    assert_eq!(&sheet.headers().unwrap()[7], "reference");
    let cells: Vec<_> = sheet.records().map(|row| row.unwrap()[7].to_owned()).collect();
    assert_eq!(cells[..marked.len()], marked.map(|cell| format!("'{cell}")));
    assert_eq!(cells[marked.len()..], [&plain[..], &["a\u{fffd}\u{fffd}=b\u{fffd}"]].concat());
}

#[test]
fn resolve_goes_on_past_an_id_that_fails() {
    let sidecar = in_doubt(&["a", "b", "c"]);
    let listed = doubts(&sidecar, 3);
    let ids = column(&listed, "id");
    let finished =
        sidecar.run(&["resolve", ids[0], "../nonsense", &format!("'{}", ids[2]), "--as", "not-made", "--force"]);
    assert_eq!((finished.code, finished.stdout.matches("resolved as not made").count()), (Some(1), 2));
    assert_mentions(&finished.stderr, &["../nonsense: no doubt has that id"]);
    assert_eq!(column(&doubts(&sidecar, 1), "reference"), ["b"]);
    assert_eq!(sidecar.run(&["resolve", ids[1]]).code, Some(2));
    assert_eq!(sidecar.run(&["resolve", ids[1], "--as", "made"]).code, Some(0));
    assert_eq!(sidecar.run(&["doubts"]).stdout, "no write is in doubt\n");
    assert_eq!(sidecar.wait_for_log("\"resolve\"")["id"], ids[0]);
}
