//! `report --mem`: samples by memory level, latency, data symbol and page size.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use perf::abi::{Attr, Sample, SampleType};

use super::spaces::Spaces;
use super::table::{Histogram, Sum, draw, share_and_samples};

const WEIGHTS: SampleType = SampleType::WEIGHT.union(SampleType::WEIGHT_STRUCT);
pub(super) const FIELDS: SampleType =
    WEIGHTS.union(SampleType::ADDR).union(SampleType::DATA_SRC).union(SampleType::DATA_PAGE_SIZE);

#[derive(Default)]
pub(super) struct Memory {
    levels: Histogram<String>,
    /// By the bits that the latency takes.
    latencies: Histogram<u32>,
    data: Histogram<String>,
    pages: Histogram<u64>,
}

/// The latency in cycles, or 0.
pub(super) fn latency(attr: &Attr, sample: &Sample) -> u64 {
    if attr.sample_type.contains(SampleType::WEIGHT_STRUCT) {
        sample.weight & u64::from(u32::MAX)
    } else {
        sample.weight
    }
}

impl Memory {
    pub fn add(&mut self, sample: &Sample, sum: Sum, spaces: &Spaces) {
        self.levels.add(level(sample.data_src), sum);
        self.latencies.add(u64::BITS - sum.latency.leading_zeros(), sum);
        self.data.add(spaces.data(sample.id.pid, sample.addr), sum);
        self.pages.add(sample.data_page_size, sum);
    }

    pub fn draw(&self, text: &mut String, attr: &Attr, total: Sum, limit: f64) {
        let mut table = |heading: &str, field, option: &str, rows: Vec<(String, Sum)>| {
            if !attr.sample_type.intersects(field) {
                return *text += &format!("# {heading}: not recorded; `record {option}` adds it\n\n");
            }
            let timed = total.latency > 0;
            let row = |(name, sum): (String, Sum)| {
                let mut cells = share_and_samples(sum, total, limit)?;
                cells.extend(timed.then(|| format!("{:.1}", sum.latency as f64 / sum.samples as f64)));
                cells.push(name);
                Some(cells)
            };
            let headings: Vec<&str> = ["Overhead", "Samples"]
                .into_iter()
                .chain(timed.then_some("Mean cycles"))
                .chain([heading])
                .collect();
            draw(text, &headings, headings.len() - 1, &rows.into_iter().filter_map(row).collect::<Vec<_>>());
        };
        let named =
            |rows: Vec<(&String, Sum)>| rows.into_iter().map(|(name, sum)| (name.clone(), sum)).collect();
        table("Memory level", SampleType::DATA_SRC, "-d", named(self.levels.heaviest_first()));
        table(
            "Latency",
            WEIGHTS,
            "-W",
            self.latencies.by_key().into_iter().map(|(&bits, sum)| (band(bits), sum)).collect(),
        );
        table("Data symbol or mapping", SampleType::ADDR, "-d", named(self.data.heaviest_first()));
        let pages = self.pages.by_key().into_iter().map(|(&size, sum)| (page(size), sum)).collect();
        table("Page size", SampleType::DATA_PAGE_SIZE, "--data-page-size", pages);
    }
}

fn band(bits: u32) -> String {
    if bits == 0 {
        "N/A".into()
    } else {
        format!("{} to {} cycles", 1u64 << (bits - 1), u64::MAX >> (64 - bits))
    }
}

fn page(bytes: u64) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(|(shift, _)| bytes >> shift > 0);
    unit.map_or("N/A".into(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

/// The level in a `perf_mem_data_src`. Bits 33 to 36 number it; older kernels set only one of the
/// bits from 8 up. Bits 6 and 7 are hit and miss, and bit 37 is remote.
fn level(source: u64) -> String {
    const BY_BIT: [&str; 11] = [
        "L1",
        "LFB",
        "L2",
        "L3",
        "RAM",
        "Remote RAM",
        "Remote RAM",
        "Remote cache",
        "Remote cache",
        "I/O",
        "Uncached",
    ];
    const BY_NUMBER: [&str; 16] = [
        "",
        "L1",
        "L2",
        "L3",
        "L4",
        "L2 MHB",
        "Memory-side cache",
        "",
        "Uncached",
        "CXL",
        "I/O",
        "Cache",
        "LFB",
        "RAM",
        "PMEM",
        "",
    ];
    let bit = |number: u32| source >> number & 1 != 0;
    let name = match BY_NUMBER[(source >> 33 & 15) as usize] {
        "" => BY_BIT.get((source >> 8).trailing_zeros() as usize).map(|&name| name.into()),
        name => Some(format!("{}{name}", if bit(37) { "Remote " } else { "" })),
    };
    name.map_or("N/A".into(), |name: String| {
        name + if bit(7) {
            " miss"
        } else if bit(6) {
            " hit"
        } else {
            ""
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_come_from_the_number_or_else_the_bits() {
        let (hit, miss) = (2 << 5, 4 << 5);
        for (source, name) in [
            (perf::abi::DATA_SRC_UNKNOWN, "N/A"),
            (0, "N/A"),
            (hit | 0x08 << 5 | 1 << 33, "L1 hit"),
            (miss | 0x08 << 5, "L1 miss"),
            (hit | 0x40 << 5 | 0xf << 33, "L3 hit"),
            (hit | 0x80 << 5 | 0xd << 33, "RAM hit"),
            (hit | 0x100 << 5 | 0xd << 33 | 1 << 37, "Remote RAM hit"),
        ] {
            assert_eq!(level(source), name, "{source:#x}");
        }
    }
}
