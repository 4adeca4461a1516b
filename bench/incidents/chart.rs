//! Draws the comparison of breakers as an SVG chart of stacked bars.

use super::{BREAKERS, Mean};

const LEFT: f64 = 230.0;
const WIDTH: f64 = 480.0;
/// The number of calls at which a bar is cut short. Its label still gives the full figures.
const MOST: f64 = 8000.0;
const BAR: usize = 13;
const GROUP: usize = 3 * BAR + 10;
const DOOMED: &str = "#d1495b";
const REFUSED: &str = "#30638e";

pub fn draw(rows: &[(String, [Mean; 3])]) -> String {
    let height = 62 + rows.len() * GROUP;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}" font-family="sans-serif" font-size="11" fill="#222">
<rect width="820" height="{height}" fill="#fff"/>
<text x="10" y="20" font-size="14" font-weight="bold">Calls lost to each incident, at 100 calls a second (shorter is better)</text>
<rect x="{LEFT}" y="31" width="10" height="10" fill="{DOOMED}"/><text x="245" y="40">doomed: sent, and failed</text>
<rect x="400" y="31" width="10" height="10" fill="{REFUSED}"/><text x="415" y="40">refused: blocked, but would have succeeded</text>
"##
    );
    for (group, (name, means)) in rows.iter().enumerate() {
        let top = 55 + group * GROUP;
        svg += &format!("<text x=\"10\" y=\"{}\" font-size=\"12\">{name}</text>\n", top + BAR + 10);
        for (index, (breaker, mean)) in BREAKERS.iter().zip(means).enumerate() {
            svg += &bar(breaker, mean, top + index * BAR, if index == 0 { "bold" } else { "normal" });
        }
    }
    svg + "</svg>\n"
}

fn bar(breaker: &str, mean: &Mean, top: usize, weight: &str) -> String {
    let length = |calls: f64| calls.min(MOST) / MOST * WIDTH;
    let (doomed, both, baseline) = (length(mean.doomed), length(mean.doomed + mean.refused), top + 10);
    format!(
        r#"<g font-weight="{weight}"><text x="{}" y="{baseline}" text-anchor="end">{breaker}</text><rect x="{LEFT}" y="{top}" width="{both:.1}" height="11" fill="{REFUSED}"/><rect x="{LEFT}" y="{top}" width="{doomed:.1}" height="11" fill="{DOOMED}"/><text x="{:.1}" y="{baseline}">{}</text></g>
"#,
        LEFT - 6.0,
        LEFT + both + 5.0,
        mean.pair()
    )
}
