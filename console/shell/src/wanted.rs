//! The files that `--get` names: walking them, and knowing which of them a results area still lacks.

use crate::platform::{Kernel, Node, Results};
use alloc::{collections::BTreeMap, format, string::String, vec, vec::Vec};
use console::{IoError, absolute_path, plain_path};
use link::bundle::{self, Bundle, Kind};
use link::message::CHUNK;
use link::results::WITH_FOLDERS;

/// A file, or all the regular files in a folder. Links inside it are left out, so the walk ends.
pub struct Walk<'a> {
    kernel: &'a dyn Kernel,
    root: &'a str,
    /// Each folder on the way down, with the names in it that are still to come.
    pending: Vec<(String, Vec<(String, Node)>)>,
}

/// A file that a [`Walk`] has come to.
pub struct Found {
    pub path: String,
    /// The part of the path that follows the root.
    pub below: String,
    /// Its size, and whether it may be run.
    pub file: Result<(u64, bool), IoError>,
}

impl<'a> Walk<'a> {
    pub fn new(kernel: &'a dyn Kernel, root: &'a str) -> Self {
        Self { kernel, root, pending: vec![(String::new(), vec![(String::new(), Node::Directory)])] }
    }
}

impl Iterator for Walk<'_> {
    type Item = Found;

    fn next(&mut self) -> Option<Found> {
        loop {
            let (above, names) = self.pending.last_mut()?;
            let Some((own, _)) = names.pop() else {
                self.pending.pop();
                continue;
            };
            let below = if above.is_empty() { own } else { format!("{above}/{own}") };
            let path = if below.is_empty() { self.root.into() } else { format!("{}/{below}", self.root) };
            let file = match self.kernel.node(&path) {
                Ok(Node::File { size, executable }) => Ok((size, executable)),
                Ok(Node::Directory) => match self.kernel.list_written(&path) {
                    Ok(mut names) => {
                        names.retain(|(_, node)| *node != Node::Other);
                        self.pending.push((below, names));
                        continue;
                    }
                    Err(error) => Err(error),
                },
                Ok(Node::Other) => Err(IoError::Other("it is neither a file nor a directory".into())),
                // The tree lists such a name with a replacement character, under which it has no file.
                Err(IoError::NotFound) if below.contains(char::REPLACEMENT_CHARACTER) => {
                    Err(IoError::Other("its name is not UTF-8".into()))
                }
                Err(error) => Err(error),
            };
            return Some(Found { path, below, file });
        }
    }
}

/// What `image --get` names.
pub struct Wanted {
    /// Plain paths, as are all here.
    pub roots: Vec<String>,
    directory: String,
    /// A digest of each file under the roots that needs no saving: it came with the image, or has been saved.
    /// Once the tree's file has been seen to have that digest, its [stamp](Kernel::stamp) spares reading it again.
    known: BTreeMap<String, (u64, Option<u64>)>,
}

/// Adds the next [`CHUNK`] of a file to its digest.
fn digest(so_far: u64, piece: &[u8]) -> u64 {
    bundle::digest([so_far.to_le_bytes(), bundle::digest(piece).to_le_bytes()].as_flattened())
}

/// The rest of `path`, if it is `folder` or lies in it.
fn under<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Wanted {
    pub fn new(bundle: &Bundle) -> Self {
        let directory = plain_path(&bundle.manifest.cwd);
        let absolute = |name: &String| plain_path(&absolute_path(&directory, name));
        let roots = bundle.manifest.get.iter().map(absolute).collect();
        let mut wanted = Self { roots, directory, known: BTreeMap::new() };
        for (entry, contents) in bundle.entries().filter(|(entry, _)| matches!(entry.kind, Kind::File { .. }))
        {
            wanted.note(&entry.path, contents.chunks(CHUNK));
        }
        wanted
    }

    /// Notes that the file at `path` needs no saving while it has these contents.
    pub fn note<'a>(&mut self, path: &str, pieces: impl Iterator<Item = &'a [u8]>) {
        if self.roots.iter().any(|root| under(&plain_path(path), root).is_some()) {
            self.known.insert(plain_path(path), (pieces.fold(0, digest), None));
        }
    }

    /// Saves a file of the tree, unless that needs no saving. No copy is made, as it may fill the machine.
    pub fn save(
        &mut self,
        kernel: &dyn Kernel,
        results: &mut dyn Results,
        path: &str,
        size: u64,
    ) -> Result<(), String> {
        let (plain, stamp) = (plain_path(path), kernel.stamp(path));
        let known = self.known.get(&plain).copied();
        if stamp.is_some() && known.is_some_and(|(_, seen)| seen == stamp) {
            return Ok(());
        }
        let mut read = |offset, buffer: &mut [u8]| {
            let length = kernel.read_at(path, offset, buffer).unwrap_or(0);
            buffer[length..].fill(0);
        };
        let mut buffer = vec![0; CHUNK];
        let sum = (0..size).step_by(CHUNK).fold(0, |sum, offset| {
            let piece = &mut buffer[..(size - offset).min(CHUNK as u64) as usize];
            read(offset, piece);
            digest(sum, piece)
        });
        if known.is_none_or(|(saved, _)| saved != sum) {
            let name = under(&plain, &self.directory).unwrap_or(&plain).trim_start_matches('/');
            results.save_from(&format!("{WITH_FOLDERS}{name}"), size, &mut read)?;
        }
        // The size was asked before the stamp, and a background job may have changed it in between.
        let is_whole = matches!(kernel.node(path), Ok(Node::File { size: now, .. }) if now == size);
        self.known.insert(plain, (sum, stamp.filter(|_| is_whole)));
        Ok(())
    }
}
