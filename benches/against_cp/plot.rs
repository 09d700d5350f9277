//! Draws the jobs table as a bar chart.

use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::error::Result;
use crate::jobs::Row;

const ROW_PIXELS: u32 = 19;

/// Draws a bar for each job's time, a paler one over it for its floor, a tick at its limit, and a line at `cp`.
pub fn draw(rows: &[Row], path: &Path) -> Result<()> {
    let count = rows.len() as f64;
    let font = TextStyle::from(("sans-serif", 16));
    let area = SVGBackend::new(path, (760, ROW_PIXELS * rows.len() as u32 + 75)).into_drawing_area();
    area.fill(&WHITE)?;
    let widest = rows.iter().map(|row| row.ratio.max(row.limit)).fold(1.0, f64::max) + 0.1;
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .margin_left(220)
        .x_label_area_size(45)
        .build_cartesian_2d(0.0..widest, 0.0..count)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(font.clone())
        .x_desc("time over cp; the paler part is the floor, and the tick is the limit")
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, count)], BLACK.mix(0.35))])?;

    let at_end = font.pos(Pos::new(HPos::Right, VPos::Center));
    for (index, row) in rows.iter().enumerate() {
        let middle = count - index as f64 - 0.5;
        let colour = if row.is_met { RGBColor(43, 108, 176) } else { RGBColor(192, 86, 33) };
        chart.draw_series([Rectangle::new(
            [(0.0, middle - 0.4), (row.ratio, middle + 0.4)],
            colour.filled(),
        )])?;
        let floor = [(0.0, middle - 0.4), (row.floor.min(row.ratio), middle + 0.4)];
        chart.draw_series([Rectangle::new(floor, WHITE.mix(0.35).filled())])?;
        let tick = [(row.limit, middle - 0.4), (row.limit, middle + 0.4)];
        chart.draw_series([PathElement::new(tick, BLACK.stroke_width(2))])?;
        let (start, y) = chart.backend_coord(&(0.0, middle));
        let (end, _) = chart.backend_coord(&(row.ratio, middle));
        area.draw_text(row.name, &at_end, (start - 8, y))?;
        area.draw_text(&format!("{:.2}", row.ratio), &at_end.color(&WHITE), (end - 5, y))?;
    }
    Ok(area.present()?)
}
