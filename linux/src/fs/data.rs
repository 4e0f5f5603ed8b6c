//! The bytes of a regular file.
//!
//! A file starts as borrowed or received bytes that are never changed. Each page that is written, or mapped
//! so that it could be, gets a frame that lies over them. Pages with neither read as zeros.

use alloc::{borrow::Cow, collections::BTreeMap, sync::Arc};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{
    errno::{EFBIG, ENOSPC, Result, require},
    kernel::{Kernel, OutOfMemory},
    limits,
    memory::{Fault, Frame, PAGE},
};

pub struct Data {
    kernel: &'static dyn Kernel,
    base: Cow<'static, [u8]>,
    frames: BTreeMap<u64, Arc<Frame>>,
    size: u64,
    /// What [`Data::stamp`] has given, if nothing has changed since.
    stamp: Option<u64>,
}

/// Files outlive their run, so they may not take the memory that the next program needs to start.
pub fn has_room(kernel: &dyn Kernel) -> bool {
    kernel.available_memory() > (kernel.total_memory() / 16).min(64 << 20)
}

impl Data {
    pub fn new(kernel: &'static dyn Kernel, base: Cow<'static, [u8]>) -> Data {
        Data { kernel, size: base.len() as u64, base, frames: BTreeMap::new(), stamp: None }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether no page has been written, or mapped so that it could be.
    pub fn is_unwritten(&self) -> bool {
        self.frames.is_empty()
    }

    /// The whole file, if it is still just the bytes that it borrowed.
    pub fn borrowed(&self) -> Option<&'static [u8]> {
        match self.base {
            Cow::Borrowed(bytes) if self.frames.is_empty() && bytes.len() as u64 == self.size => Some(bytes),
            _ => None,
        }
    }

    /// A number that no other file has, and that this one keeps only while its bytes stay the same. There is none
    /// while a page is mapped, as it may be written unseen.
    pub fn stamp(&mut self) -> Option<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let is_mapped = self.frames.values().any(|frame| Arc::strong_count(frame) > 1);
        (!is_mapped).then(|| *self.stamp.get_or_insert_with(|| NEXT.fetch_add(1, Relaxed)))
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let length = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < length {
            let at = offset + done as u64;
            let part = &mut buffer[done..length.min(done + (PAGE - at % PAGE) as usize)];
            if let Some(frame) = self.frames.get(&(at / PAGE)) {
                frame.read((at % PAGE) as usize, part);
            } else {
                let base = self.base_at(at, part.len());
                let (known, zeros) = part.split_at_mut(base.len());
                known.copy_from_slice(base);
                zeros.fill(0);
            }
            done += part.len();
        }
        length
    }

    /// Writes as much as there is room for, and fails only if that is nothing.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<usize> {
        require(offset.saturating_add(bytes.len() as u64) <= limits::FILE, EFBIG)?;
        let mut done = 0;
        while done < bytes.len() {
            let at = offset + done as u64;
            let part = &bytes[done..bytes.len().min(done + (PAGE - at % PAGE) as usize)];
            let may = self.frames.contains_key(&(at / PAGE)) || has_room(self.kernel);
            let Some(Ok(frame)) = may.then(|| self.frame(at / PAGE, true)) else {
                return if done == 0 { Err(ENOSPC) } else { Ok(done) };
            };
            frame.write((at % PAGE) as usize, part);
            done += part.len();
            self.size = self.size.max(offset + done as u64);
        }
        Ok(done)
    }

    /// Adds to the end, and may take the room that other writes leave: the caller is giving up as much.
    pub fn append(&mut self, mut bytes: &[u8]) -> Result<(), OutOfMemory> {
        while let Some(part @ [_, ..]) =
            bytes.split_off(..bytes.len().min((PAGE - self.size % PAGE) as usize))
        {
            self.frame(self.size / PAGE, true)?.write((self.size % PAGE) as usize, part);
            self.size += part.len() as u64;
        }
        Ok(())
    }

    pub fn resize(&mut self, size: u64) -> Result<()> {
        require(size <= limits::FILE, EFBIG)?;
        self.stamp = None;
        let kept = size.min(self.size);
        match &mut self.base {
            base if kept == 0 => *base = Cow::Borrowed(&[]),
            Cow::Borrowed(bytes) => *bytes = &bytes[..bytes.len().min(kept as usize)],
            Cow::Owned(bytes) => bytes.truncate(kept as usize),
        }
        self.frames.split_off(&kept.div_ceil(PAGE));
        if let Some(last) = self.frames.get(&(kept / PAGE)) {
            last.clear_from((kept % PAGE) as usize);
        }
        self.size = size;
        Ok(())
    }

    /// A frame for a mapping. Unless `keep` makes it the file's own, it may be a copy that the file forgets,
    /// so that running a program leaves nothing behind.
    pub fn page(&mut self, index: u64, keep: bool) -> Result<Arc<Frame>, Fault> {
        if index >= self.size.div_ceil(PAGE) {
            return Err(Fault::PastEndOfFile);
        }
        if keep && !self.frames.contains_key(&index) && !has_room(self.kernel) {
            return Err(Fault::OutOfMemory);
        }
        Ok(self.frame(index, keep)?)
    }

    fn frame(&mut self, index: u64, keep: bool) -> Result<Arc<Frame>, OutOfMemory> {
        if keep {
            self.stamp = None;
        }
        if let Some(frame) = self.frames.get(&index) {
            return Ok(frame.clone());
        }
        let frame = Frame::holding(self.kernel, self.base_at(index * PAGE, PAGE as usize))?;
        if keep {
            self.frames.insert(index, frame.clone());
        }
        Ok(frame)
    }

    fn base_at(&self, offset: u64, most: usize) -> &[u8] {
        let rest = self.base.get(offset as usize..).unwrap_or_default();
        &rest[..rest.len().min(most)]
    }
}
