//! Reads the machine's side of the link from the file to which QEMU appends it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::FallocateFlags;
use rustix::process::{Resource, getrlimit};

/// A blocking stream, which ends once `gone` is set or the file can grow no more, and all has been read.
pub fn reader(file: Arc<File>, gone: Arc<AtomicBool>) -> impl Read {
    Tail { file, offset: 0, gone }
}

/// The limit on file size, if `file` has reached it. Freeing what was read does not shorten the file, and
/// QEMU dies or drops what does not fit.
pub fn limit_reached(file: &File) -> Option<u64> {
    getrlimit(Resource::Fsize)
        .current
        .filter(|&limit| file.metadata().is_ok_and(|about| about.len() >= limit))
}

/// Reads a growing file until its writer has gone, and frees what it has read.
struct Tail {
    file: Arc<File>,
    offset: u64,
    gone: Arc<AtomicBool>,
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const STEP: u64 = 1 << 20;
        let limit = buffer.len().min(STEP as usize);
        let asked = Instant::now();
        loop {
            // Asked before the read, so that the writer's last bytes are not missed.
            let gone = self.gone.load(Ordering::Acquire) || limit_reached(&self.file).is_some();
            let length = self.file.read_at(&mut buffer[..limit], self.offset)?;
            if length > 0 || gone {
                let start = self.offset / STEP * STEP;
                self.offset += length as u64;
                if self.offset >= start + STEP {
                    rustix::fs::fallocate(
                        &self.file,
                        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                        start,
                        STEP,
                    )?;
                }
                return Ok(length);
            }
            // The machine may be waiting for an answer, so this is never late by more than a small part of its wait.
            thread::sleep((asked.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(8)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::qemu::process::unnamed_file;

    #[test]
    fn the_kernels_bytes_come_whole_and_their_memory_is_freed() {
        let messages: Vec<u8> = (0..5 << 20).map(|n: u32| (n % 251) as u8).collect();
        let mut file = unnamed_file("test").unwrap();
        file.write_all(&messages).unwrap();

        let (file, mut read) = (Arc::new(file), Vec::new());
        io::copy(&mut reader(file.clone(), Arc::new(true.into())), &mut read).unwrap();
        assert!(read == messages);
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 << 20);
    }
}
