//! Doubts as text for a terminal or a spreadsheet. Whatever a caller or a handler wrote stays text.

use serde_json::{Value, json};

use crate::journal::ListedDoubt;

/// Each column is named after the path of the field that fills it, in a doubt's JSON.
const COLUMNS: &str = "id,time,route,replica,method,cause,key_hash,reference,tenant,trace_id,upstream_request_id,\
                       status,attempts,last_ended,got_2xx,state,resolution.outcome,resolution.by,resolution.time,\
                       resolution.note,last_check.result,last_check.time,last_check.note";

/// Returns whether a character is unsafe to print. The characters that set the direction of text are included, because
/// they could reverse the rest of a row.
pub fn is_control(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Returns a field, such as `resolution.note`, with its control characters replaced. The JSON keeps the original.
pub fn cell(doubt: &Value, path: &str) -> String {
    match path.split('.').fold(doubt, |value, name| &value[name]) {
        Value::Null => String::new(),
        Value::String(text) => text.replace(is_control, "\u{fffd}"),
        other => other.to_string(),
    }
}

pub fn csv_header() -> String {
    format!("{COLUMNS}\n")
}

pub fn csv_rows(doubts: &[ListedDoubt]) -> String {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    for doubt in doubts.iter().map(|doubt| json!(doubt)) {
        // Writing text to memory can't fail.
        let _ = sheet.write_record(COLUMNS.split(',').map(|column| as_text(cell(&doubt, column))));
    }
    String::from_utf8(sheet.into_inner().unwrap_or_default()).unwrap_or_default()
}

/// Puts an apostrophe before a cell that a spreadsheet would misread. A spreadsheet would run a formula, round a long
/// number or drop its zeros, and take `12/2026` for a date.
fn as_text(cell: String) -> String {
    let text = cell.trim();
    let is_formula = text.starts_with(['=', '+', '-', '@', '\'', '＝', '＋', '－', '＠']);
    let is_short_integer = cell.len() <= 11 && cell.parse::<u64>().is_ok_and(|number| number.to_string() == cell);
    let is_figure = text.contains(|letter: char| letter.is_ascii_digit())
        && (!text.contains(char::is_alphabetic) || text.parse::<f64>().is_ok());
    let is_boolean = text.to_ascii_lowercase().parse::<bool>().is_ok();
    if is_formula || is_boolean || is_figure && !is_short_integer { format!("'{cell}") } else { cell }
}
