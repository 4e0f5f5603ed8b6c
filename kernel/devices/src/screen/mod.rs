//! A text console on a framebuffer, with scrollback.
//!
//! It never allocates or waits, so it works from the first boot stage and in a crash report.
//! Scrolling back holds only the view: output goes on into the history at full speed.

mod pixels;
mod text;

use anstyle_parse::Parser;
pub use pixels::Framebuffer;
use text::Text;

use crate::keyboard;

/// One line of text, at the widest.
pub type Line = [u8; 200];

const MOST_ROWS: usize = 100;
/// Marks a cell that is drawn black on white.
const INVERSE: u8 = 0x80;
const SCROLLED_BACK: &[u8] = b"-- PgUp, PgDn: scroll   any other key: back to the end --";

/// The console on the screen.
pub struct Screen<'a> {
    framebuffer: Framebuffer<'a>,
    /// What the framebuffer shows now. Only cells that differ are drawn.
    shown: &'a mut [Line],
    text: Text<'a>,
    parser: Parser,
    /// The line at the top of the view, while it is scrolled back.
    hold: Option<usize>,
}

impl<'a> Screen<'a> {
    /// Clears the framebuffer and takes it over. `lines` must be zeroed; the more there are, the longer
    /// the history. Gives `None` if either is too small to be of use.
    pub fn new(framebuffer: Framebuffer<'a>, lines: &'a mut [Line]) -> Option<Self> {
        let (columns, rows) = framebuffer.cells();
        let (columns, rows) = (columns.min(size_of::<Line>()), rows.min(MOST_ROWS));
        if columns < 2 || rows < 2 || framebuffer.pixel_bytes == 0 || lines.len() < 2 * rows {
            return None;
        }
        framebuffer.bytes.fill(0);
        let (shown, ring) = lines.split_at_mut(rows);
        let text = Text { ring, columns, rows, line: 0, column: 0, top: 0 };
        Some(Self { framebuffer, shown, text, parser: Parser::default(), hold: None })
    }

    /// Shows a terminal's byte stream. A line feed also returns the carriage.
    pub fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.parser.advance(&mut self.text, byte));
        self.paint();
    }

    /// Jumps to the end of the output and abandons any half-written escape sequence.
    pub fn follow(&mut self) {
        (self.hold, self.parser) = (None, Parser::default());
        self.paint();
    }

    /// Its columns and rows.
    pub fn size(&self) -> (usize, usize) {
        (self.text.columns, self.text.rows)
    }

    /// Scrolls for Page Up and Page Down, and returns true. Any other key jumps to the end of the output.
    pub fn take_key(&mut self, key: &[u8]) -> bool {
        let (top, page) = (self.view_top(), self.text.rows - 1);
        let hold = match key {
            keyboard::PAGE_UP => Some(top.saturating_sub(page).max(self.text.oldest())),
            keyboard::PAGE_DOWN => Some(top + page),
            _ => None,
        };
        self.hold = hold.filter(|&hold| hold < self.text.top);
        self.paint();
        hold.is_some()
    }

    /// The rows on the screen, for tests.
    pub fn rows(&self) -> impl Iterator<Item = alloc::string::String> {
        let text = |row: &Line| row.iter().map(|cell| char::from((cell & !INVERSE).max(b' '))).collect();
        self.shown.iter().map(text).map(|row: alloc::string::String| row.trim_end().into())
    }

    fn view_top(&self) -> usize {
        self.hold.map_or(self.text.top, |hold| hold.max(self.text.oldest()).min(self.text.top))
    }

    fn paint(&mut self) {
        let (top, columns) = (self.view_top(), self.text.columns);
        for (row, shown) in self.shown.iter_mut().enumerate() {
            let mut wanted = *self.text.get(top + row);
            if top < self.text.top && row == self.text.rows - 1 {
                wanted.fill(0);
                wanted
                    .iter_mut()
                    .zip(SCROLLED_BACK)
                    .for_each(|(cell, character)| *cell = character | INVERSE);
            } else if top + row == self.text.line {
                wanted[self.text.column.min(columns - 1)] |= INVERSE;
            }
            if wanted == *shown {
                continue;
            }
            for column in (0..columns).filter(|&column| wanted[column] != shown[column]) {
                self.framebuffer.draw(column, row, wanted[column] & !INVERSE, wanted[column] >= INVERSE);
            }
            *shown = wanted;
        }
    }
}
