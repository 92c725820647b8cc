//! Draws `docs/performance.svg` from the results table in `docs/performance.md`, so that the two cannot differ.

use std::fmt::Write;

use anyhow::{Context, Result};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.md");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg");
const PEERS: [&str; 3] = ["PostGraphile", "graphile-worker", "Debezium"];

const STYLE: &str = "text { font: 13px system-ui, sans-serif; fill: #1f2328 } .work { font-weight: 600 } \
    .ground { fill: #fff } .own { fill: #2563eb } .peer { fill: #9ca3af }";
const WIDTH: usize = 720;
const LONGEST_BAR: f64 = 460.0;
const BARS_LEFT: f64 = 130.0;
const LINE_HEIGHT: usize = 22;

pub fn draw() -> Result<()> {
    let page = std::fs::read_to_string(PAGE)?;
    let mut shapes = String::new();
    let mut top = 0;
    for line in page.lines() {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let [_, workload, our_rate, _, _, peer, peer_rate, _, _, ratio, ..] = cells[..] else { continue };
        if !PEERS.contains(&peer) {
            continue;
        }
        let our_rate: f64 = our_rate.parse()?;
        let peer_rate: f64 = peer_rate.parse()?;
        let ratio = ratio.split(' ').next().context("a row has no ratio")?;
        top += LINE_HEIGHT + 10;
        writeln!(shapes, r#"<text class="work" x="16" y="{top}">{workload}: {ratio} ×</text>"#)?;
        for (name, class, rate) in [("Afterword", "own", our_rate), (peer, "peer", peer_rate)] {
            top += LINE_HEIGHT;
            let length = LONGEST_BAR * rate / our_rate.max(peer_rate);
            let bar_top = top - 13;
            let label_left = BARS_LEFT + length + 8.0;
            writeln!(shapes, r#"<text x="16" y="{top}">{name}</text>"#)?;
            let bar = format!(r#"x="{BARS_LEFT}" y="{bar_top}" width="{length:.0}" height="16" rx="2""#);
            writeln!(shapes, r#"<rect class="{class}" {bar}/>"#)?;
            writeln!(shapes, r#"<text x="{label_left:.0}" y="{top}">{rate} a second</text>"#)?;
        }
    }
    let height = top + LINE_HEIGHT;
    let chart = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" role=\"img\">\n\
         <title>Afterword beside its peers, on PostgreSQL</title>\n<style>{STYLE}</style>\n\
         <rect class=\"ground\" width=\"100%\" height=\"100%\" rx=\"6\"/>\n{shapes}</svg>\n"
    );
    Ok(std::fs::write(CHART, chart)?)
}
