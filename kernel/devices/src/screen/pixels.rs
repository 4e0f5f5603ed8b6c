//! Draws characters on a linear framebuffer.
//!
//! Text is grey on black, so the order of the colour channels does not matter. The framebuffer is
//! never read: on real hardware that is very slow.

use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

const HEIGHT: RasterHeight = RasterHeight::Size16;
const WIDTH: usize = get_raster_width(FontWeight::Regular, HEIGHT);
/// Glyphs grow on a dense display, as long as this many rows remain.
const FEWEST_ROWS: usize = 33;

/// The framebuffer that the firmware left.
pub struct Framebuffer<'a> {
    /// Its memory.
    pub bytes: &'a mut [u8],
    /// Visible pixels in a row.
    pub width: usize,
    /// Rows of pixels.
    pub height: usize,
    /// Pixels from one row to the next, which can be more than `width`.
    pub stride: usize,
    /// Bytes in a pixel.
    pub pixel_bytes: usize,
}

impl Framebuffer<'_> {
    fn scale(&self) -> usize {
        (self.height / (FEWEST_ROWS * HEIGHT.val())).min(self.width / (100 * WIDTH)).max(1)
    }

    /// How many columns and rows of characters fit.
    pub(super) fn cells(&self) -> (usize, usize) {
        (self.width / (WIDTH * self.scale()), self.height / (HEIGHT.val() * self.scale()))
    }

    pub(super) fn draw(&mut self, column: usize, row: usize, character: u8, inverse: bool) {
        let Some(glyph) = get_raster(character.max(b' ').into(), FontWeight::Regular, HEIGHT) else { return };
        let (scale, invert) = (self.scale(), if inverse { 0xFF } else { 0 });
        let lines = glyph.rows().flat_map(|line| core::iter::repeat_n(line, scale));
        for (y, line) in (row * HEIGHT.val() * scale..).zip(lines) {
            let start = (y * self.stride + column * WIDTH * scale) * self.pixel_bytes;
            let dots =
                self.bytes.get_mut(start..).unwrap_or_default().chunks_exact_mut(scale * self.pixel_bytes);
            for (dot, level) in dots.zip(line) {
                match dot.as_chunks_mut::<4>() {
                    // Whole words, because each store to an uncached framebuffer crosses the bus.
                    (words, []) => words.iter_mut().for_each(|word| *word = [level ^ invert; 4]),
                    _ => dot.fill(level ^ invert),
                }
            }
        }
    }
}
