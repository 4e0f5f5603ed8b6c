//! The console's text and its history, with as much of a VT100 as a line editor needs.

use anstyle_parse::{Params, Perform};

use super::Line;

/// Lines are numbered from the first ever written; a ring keeps the newest.
pub(super) struct Text<'a> {
    pub(super) ring: &'a mut [Line],
    pub(super) columns: usize,
    pub(super) rows: usize,
    /// The cursor. `column` equals `columns` after a character in the last one, until the next wraps.
    pub(super) line: usize,
    pub(super) column: usize,
    /// The line at the top of the live screen.
    pub(super) top: usize,
}

impl Text<'_> {
    pub(super) fn get(&mut self, line: usize) -> &mut Line {
        &mut self.ring[line % self.ring.len()]
    }

    /// The first line that the ring still has.
    pub(super) fn oldest(&self) -> usize {
        (self.top + self.rows).saturating_sub(self.ring.len())
    }

    fn scroll(&mut self) {
        self.get(self.top + self.rows).fill(0);
        self.top += 1;
    }

    fn new_line(&mut self) {
        (self.line, self.column) = (self.line + 1, 0);
        if self.line >= self.top + self.rows {
            self.scroll();
        }
    }

    fn erase_rest_of_line(&mut self) {
        let column = self.column;
        self.get(self.line).iter_mut().skip(column).for_each(|cell| *cell = 0);
    }
}

impl Perform for Text<'_> {
    fn print(&mut self, character: char) {
        if self.column >= self.columns {
            self.new_line();
        }
        // The font has only ASCII.
        let byte = match character {
            ' '..='~' => character as u8,
            '±' => b'~',
            'µ' => b'u',
            _ => b'?',
        };
        let column = self.column;
        if let Some(cell) = self.get(self.line).get_mut(column) {
            *cell = byte;
        }
        self.column += 1;
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\n' => self.new_line(),
            b'\r' => self.column = 0,
            b'\t' => self.column = (self.column + 1).next_multiple_of(8).min(self.columns),
            0x08 => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, _: &[u8], _: bool, action: u8) {
        let parameter =
            |index| parameters.iter().nth(index).and_then(|it| it.first()).map_or(0, |&it| it.into());
        let count: usize = parameter(0).max(1);
        let (last_line, last_column) = (self.top + self.rows - 1, self.columns - 1);
        match action {
            b'A' => self.line = self.line.saturating_sub(count).max(self.top),
            b'B' => self.line = (self.line + count).min(last_line),
            b'C' => self.column = (self.column + count).min(last_column),
            b'D' => self.column = self.column.saturating_sub(count),
            b'G' => self.column = (count - 1).min(last_column),
            b'H' => {
                self.line = (self.top + count - 1).min(last_line);
                self.column = (parameter(1).max(1) - 1).min(last_column);
            }
            b'J' if parameter(0) == 0 => {
                self.erase_rest_of_line();
                (self.line + 1..=last_line).for_each(|line| self.get(line).fill(0));
            }
            // Clearing scrolls the screen into the history, so that nothing is lost.
            b'J' => {
                (0..self.rows).for_each(|_| self.scroll());
                self.line += self.rows;
            }
            b'K' if parameter(0) == 0 => self.erase_rest_of_line(),
            b'K' => self.get(self.line).fill(0),
            _ => {}
        }
    }
}
