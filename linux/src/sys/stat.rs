//! What is known about a file, and the little of it that can be changed.
//!
//! Root owns everything, and a file has one time, that of its last change.

use linux_raw_sys::general::*;

use crate::{
    clock::SECOND,
    errno::*,
    fs::{Kind, Node},
    memory::PAGE,
    thread::Call,
};

struct Facts {
    mode: u64,
    links: u64,
    size: u64,
    blocks: u64,
    /// The major and minor number of a device.
    device: (u64, u64),
    time: [u64; 2],
}

fn facts(node: &Node) -> Facts {
    let (mode, size, meta) = (node.mode().into(), node.size(), node.meta.lock());
    Facts {
        mode,
        links: meta.links.into(),
        size,
        blocks: size.next_multiple_of(PAGE) / 512,
        device: if let Kind::Device(device) = node.kind { (1, device as u64) } else { (0, 0) },
        time: [meta.modified / SECOND, meta.modified % SECOND],
    }
}

pub fn access(node: &Node, wanted: u32) -> Result<u64> {
    require(wanted <= R_OK | W_OK | X_OK, EINVAL)?;
    require(wanted & W_OK == 0 || !node.meta.lock().sealed, EACCES)?;
    require(wanted & X_OK == 0 || node.is_directory() || node.mode() & 0o111 != 0, EACCES).map(|()| 0)
}

pub fn change_mode(node: &Node, mode: u32) -> Result<u64> {
    let mut meta = node.meta.lock();
    require(!meta.sealed, EPERM)?;
    meta.permissions = mode & 0o7777;
    Ok(0)
}

impl Call<'_> {
    pub fn stat(&self, node: &Node, address: u64) -> Result<u64> {
        let Facts { mode, links, size, blocks, device, time } = facts(node);
        let mut words = [0; 18];
        words[..9].copy_from_slice(&[
            1,
            node.number,
            links,
            mode,
            0,
            device.0 << 8 | device.1,
            size,
            PAGE,
            blocks,
        ]);
        words[9..15].copy_from_slice([time; 3].as_flattened());
        self.write(address, &words).map(|()| 0)
    }

    pub fn statx(&self, node: &Node, address: u64) -> Result<u64> {
        let Facts { mode, links, size, blocks, device, time } = facts(node);
        let (mut words, known) = ([0; 32], u64::from(STATX_BASIC_STATS));
        words[..7].copy_from_slice(&[known | PAGE << 32, 0, links, mode << 32, node.number, size, blocks]);
        words[8..16].copy_from_slice([time; 4].as_flattened());
        words[16..18].copy_from_slice(&[device.0 | device.1 << 32, 1 << 32]);
        self.write(address, &words).map(|()| 0)
    }

    pub fn statfs(&self, node: &Node, address: u64) -> Result<u64> {
        let kinds =
            [("/sys/kernel/tracing", TRACEFS_MAGIC), ("/sys", SYSFS_MAGIC), ("/proc", PROC_SUPER_MAGIC)];
        let path = node.path();
        let kind =
            kinds.iter().find(|kind| path.starts_with(kind.0.as_bytes())).map_or(TMPFS_MAGIC, |kind| kind.1);
        let [total, free] = <[u64; 2]>::from(self.run().memory()).map(|bytes| bytes / PAGE);
        let name = crate::limits::NAME as u64;
        self.write(
            address,
            &[kind.into(), PAGE, total, free, free, total, free, 0, name, PAGE, 0, 0, 0, 0, 0],
        )
        .map(|()| 0)
    }

    /// `utimensat`.
    pub fn set_times(&self, start: u32, path: u64, times: u64, flags: u32) -> Result<u64> {
        let node = self.node(start, path, if path == 0 { AT_EMPTY_PATH } else { flags })?;
        let [_, [seconds, nanos]] =
            self.read_optional::<[[u64; 2]; 2]>(times)?.unwrap_or([[0, UTIME_NOW.into()]; 2]);
        let time = match u32::try_from(nanos) {
            Ok(UTIME_OMIT) => return Ok(0),
            Ok(UTIME_NOW) => self.run().clock.real(),
            _ => super::time::nanoseconds([(seconds as i64).max(0) as u64, nanos], 1)?,
        };
        node.meta.lock().modified = time;
        Ok(0)
    }
}
