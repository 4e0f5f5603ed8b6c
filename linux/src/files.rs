//! The file tree as the console sees it, from outside any program.

use alloc::{borrow::Cow, sync::Arc, vec::Vec};

use link::{bundle::Attributes, host_files::Version};

use crate::errno::{AWAITED, ENOENT, ENOMEM, ENOSPC, Result, require};
use crate::fs::{self, Found, Kind, Lacks, Last, Node};
use crate::{Linux, heap};

/// A file for [`Linux::add_file`].
pub struct NewFile<'a> {
    /// What it holds.
    pub contents: Contents,
    /// Its permission bits.
    pub mode: u32,
    /// The name that MMAP2 records give it, if not its own path.
    pub host_path: Option<&'a [u8]>,
}

/// A file's bytes. Neither form is copied.
pub enum Contents {
    /// Part of the boot bundle.
    Static(&'static [u8]),
    /// Received later.
    Owned(Vec<u8>),
}

/// A regular file, from [`Linux::open`].
pub struct OpenFile(Arc<Node>);

impl OpenFile {
    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// Reads at `offset`, and returns fewer bytes than asked only at the file's end.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.0.data().map_or(0, |data| data.read(offset, buffer))
    }
}

/// A generous figure for the heap that an [`Entry`] and a copy of it take, besides their names.
const LISTED_BYTES: u64 = 256;

/// One entry of the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its last component.
    pub name: Vec<u8>,
    /// Its type and permissions, as in `st_mode`.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
}

impl Entry {
    fn of(name: Vec<u8>, node: &Node) -> Entry {
        Entry { name, mode: node.mode(), size: node.size() }
    }
}

impl Linux {
    /// Adds or replaces a file, making its directories.
    pub fn add_file(&self, path: &[u8], file: NewFile<'_>) -> Result<()> {
        let bytes = match file.contents {
            Contents::Static(bytes) => Cow::Borrowed(bytes),
            Contents::Owned(bytes) => Cow::Owned(bytes),
        };
        let node = self.tree.regular(bytes, file.mode);
        node.meta.lock().host_path = file.host_path.filter(|_| self.tree.host.is_none()).map(Vec::from);
        self.tree.install(path, &node)?;
        self.from_host
            .lock()
            .extend(file.host_path.filter(|&host| host != path).map(|host| (host.into(), path.into())));
        Ok(())
    }

    /// Removes a name that is not a directory's.
    pub fn remove_file(&self, path: &[u8]) -> Result<()> {
        self.tree.unlink(&self.tree.find(&self.tree.root, path, Last::Keep, None)?, false)
    }

    /// Adds or replaces a file that is `pieces` end to end. Each is freed once it is copied, so this takes little
    /// more memory than they do.
    pub fn add_pieces(&self, path: &[u8], pieces: Vec<Vec<u8>>, mode: u32) -> Result<()> {
        let node = self.tree.regular(Cow::default(), mode);
        pieces.into_iter().try_for_each(|piece| node.data()?.append(&piece).map_err(|_| ENOSPC))?;
        self.tree.install(path, &node)
    }

    /// Makes a directory and its parents.
    pub fn add_directory(&self, path: &[u8]) -> Result<()> {
        self.tree.make_directories(path).map(|directory| directory.meta.lock().dated = false)
    }

    /// Adds or replaces a symbolic link, unless it would take the place of what it leads to.
    pub fn add_symlink(&self, path: &[u8], target: &[u8]) -> Result<()> {
        require(!target.is_empty(), ENOENT)?;
        if let Ok(Found { directory, node: Some(old), .. }) =
            self.tree.find(&self.tree.root, path, Last::Keep, None)
            && let Ok(Found { node: Some(to), .. }) = self.tree.find(&directory, target, Last::Keep, None)
            && Arc::ptr_eq(&old, &to)
        {
            return Ok(());
        }
        self.tree.install(path, &self.tree.node(Kind::Symlink(target.into()), 0o777))
    }

    /// Applies `attributes`. A run whose working directory has its own time begins at a date later than any file's.
    pub fn set_attributes(&self, attributes: Attributes<'_>) -> Result<()> {
        let Attributes { path, permissions, modified, withheld } = attributes;
        let node = self.tree.get(path.as_bytes())?;
        withheld.map(|size| node.data()?.resize(size)).transpose()?;
        let mut meta = node.meta.lock();
        (meta.permissions, meta.modified) = (permissions & 0o7777, modified.unwrap_or(meta.modified));
        meta.dated = modified.is_some();
        if let Some(size) = withheld {
            let lacks = Lacks::Bytes(Version { size, modified: meta.modified });
            (meta.host_path, meta.lacks) = (Some(path.into()), Some(lacks.into()));
        }
        Ok(())
    }

    /// Describes `path`, following links.
    pub fn entry(&self, path: &[u8]) -> Result<Entry> {
        let name = path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()).unwrap_or(path);
        Ok(Entry::of(name.into(), &*self.tree.get(path)?))
    }

    /// The entries of a directory, by name. This fails unless there is room for the caller to copy them too.
    pub fn list(&self, path: &[u8]) -> Result<Vec<Entry>> {
        let directory = self.tree.get(path)?;
        self.tree.fetch_entries(&directory)?;
        let (mut entries, mut awaited) = (self.entries(&directory, |_, _| true)?, Ok(()));
        for entry in entries.iter_mut().filter(|_| self.tree.host.is_some()) {
            match self.tree.find(&directory, &entry.name, Last::Keep, None).and_then(|found| found.existing())
            {
                Ok(node) => (entry.mode, entry.size) = (node.mode(), node.size()),
                // The host is asked about all of them at once.
                Err(AWAITED) => awaited = Err(AWAITED),
                Err(_) => {}
            }
        }
        awaited.map(|()| entries)
    }

    /// Like [`list`](Self::list), without what is the host's and holds nothing that was written here.
    pub fn list_written(&self, path: &[u8]) -> Result<Vec<Entry>> {
        let directory = self.tree.get(path)?;
        self.entries(&directory, |name, node| {
            node.is_directory() || !self.tree.is_hosts(&directory, name, node)
        })
    }

    fn entries(&self, directory: &Node, is_wanted: impl Fn(&[u8], &Node) -> bool) -> Result<Vec<Entry>> {
        let (mut count, mut bytes) = (0, 0);
        fs::tree::children(directory, None, (b"", 0), |name, _| {
            (count, bytes) = (count + 1, bytes + LISTED_BYTES + 4 * name.len() as u64);
            true
        })?;
        heap::charge(self.kernel, bytes)?;
        let mut entries = Vec::new();
        heap::reserve(&mut entries, count)?;
        fs::tree::children(directory, None, (b"", 0), |name, node| {
            entries.extend(is_wanted(name, node).then(|| Entry::of(name.into(), node)));
            entries.len() < count
        })?;
        Ok(entries)
    }

    /// Opens a file by its path or by the name that MMAP2 records give it.
    pub fn open(&self, path: &[u8]) -> Result<OpenFile> {
        let own_path = self.from_host.lock().get(path).cloned();
        let node = self
            .find(&self.tree.root, own_path.as_deref().unwrap_or(path), Last::Follow, None)?
            .existing()?;
        node.data().map(drop)?;
        self.tree.fetch_bytes(&node)?;
        Ok(OpenFile(node))
    }

    /// Reads from a file at `offset`, and returns fewer bytes than asked only at its end. A file that is the
    /// host's is not found.
    pub fn read_at(&self, path: &[u8], offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let found = self.tree.find(&self.tree.root, path, Last::Follow, None)?;
        let node = found.existing()?;
        require(!self.tree.is_hosts(&found.directory, &found.name, &node), ENOENT)?;
        Ok(node.data()?.read(offset, buffer))
    }

    /// A number that stays the same only while the file at `path` is the same file, with the same bytes.
    pub fn stamp(&self, path: &[u8]) -> Option<u64> {
        self.tree.find(&self.tree.root, path, Last::Follow, None).ok()?.existing().ok()?.data().ok()?.stamp()
    }

    /// Writes to a file at `offset`.
    pub fn write_at(&self, path: &[u8], offset: u64, bytes: &[u8]) -> Result<()> {
        let node = self.tree.get(path)?;
        self.tree.fetch_bytes(&node)?;
        require(node.data()?.write(offset, bytes)? == bytes.len(), ENOSPC)
    }

    /// A whole file, by its path or by the name that MMAP2 records give it. Borrowed where it can be.
    pub fn read(&self, path: &[u8]) -> Result<Cow<'static, [u8]>> {
        let OpenFile(node) = self.open(path)?;
        let data = node.data()?;
        if let Some(bytes) = data.borrowed() {
            return Ok(bytes.into());
        }
        let mut bytes = Vec::new();
        require(data.size() < self.kernel.available_memory(), ENOMEM)?;
        heap::reserve(&mut bytes, data.size() as usize)?;
        bytes.resize(data.size() as usize, 0);
        data.read(0, &mut bytes);
        Ok(bytes.into())
    }
}
