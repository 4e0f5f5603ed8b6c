//! `--mux-interval` and `--max-sample-rate`, which the machine has only one of.
//!
//! Of the running commands that ask for a setting, the earliest has its way. When it ends the next one's
//! takes over, and after the last the default returns. So no command changes under another that asked.

use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use perf::{Service, Settings};
use spin::Mutex;

use crate::error::Error;
use crate::job::Job;
use crate::text::grouped;

const MAX_RATE: u64 = 1_000_000_000;

struct Wish {
    id: u64,
    rotation_ns: Option<u64>,
    rate: Option<u32>,
}

/// Earliest first.
static WISHES: Mutex<Vec<Wish>> = Mutex::new(Vec::new());

fn granted(wishes: &[Wish]) -> Settings {
    let mut settings = Settings::ADAPTIVE;
    for wish in wishes.iter().rev() {
        settings.rotation_ns = wish.rotation_ns.unwrap_or(settings.rotation_ns);
        settings.adaptive_slices &= wish.rotation_ns.is_none();
        settings.max_sample_rate = wish.rate.unwrap_or(settings.max_sample_rate);
    }
    settings
}

/// One command's claim on the settings, given up on drop.
pub(crate) struct Tuning {
    perf: &'static dyn Service,
    id: u64,
}

impl Tuning {
    pub fn new(job: &mut Job, rotation_ns: Option<u64>, rate: Option<u64>) -> Result<Option<Self>, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if rotation_ns.is_none() && rate.is_none() {
            return Ok(None);
        } else if rate > Some(MAX_RATE) {
            // Refused now, since a wish that has to wait is not shown to the core until its turn.
            return Err(Error::Request(format!("--max-sample-rate can be {} at most", grouped(MAX_RATE))));
        }
        let tuning = Self { perf: job.perf, id: NEXT.fetch_add(1, Relaxed) };
        let rate = rate.map(|rate| rate as u32);
        let wish = Wish { id: tuning.id, rotation_ns, rate };
        let settings = {
            let mut wishes = WISHES.lock();
            wishes.push(wish);
            let settings = granted(&wishes);
            tuning.perf.configure(settings).map(|()| settings)
        };
        let settings = settings.map_err(Error::refused("the settings"))?;
        if rotation_ns.is_some_and(|wanted| wanted != settings.rotation_ns) {
            let ms = settings.rotation_ns as f64 / 1e6;
            job.say(format_args!("Another command's --mux-interval {ms} holds until that command ends."));
        }
        if rate.is_some_and(|wanted| wanted != settings.max_sample_rate) {
            let rate = settings.max_sample_rate;
            job.say(format_args!(
                "Another command's --max-sample-rate {rate} holds until that command ends."
            ));
        }
        Ok(Some(tuning))
    }
}

impl Drop for Tuning {
    fn drop(&mut self) {
        let mut wishes = WISHES.lock();
        wishes.retain(|wish| wish.id != self.id);
        let _ = self.perf.configure(granted(&wishes));
    }
}
