use alloc::{borrow::Cow, vec, vec::Vec};

use fastrand::Rng;

use super::kernel;
use crate::{
    errno::*,
    fs::{Data, Kind, Last, Tree},
    kernel::Kernel,
    limits,
};

#[test]
fn a_file_agrees_with_a_vector() {
    for seed in 0..40 {
        let (kernel, mut random) = (kernel(1 << 16), Rng::with_seed(seed));
        let mut model: Vec<u8> = (0..random.usize(..20_000)).map(|_| random.u8(1..)).collect();
        let base =
            if seed % 2 == 0 { Cow::Owned(model.clone()) } else { Cow::Borrowed(&*model.clone().leak()) };
        let mut file = Data::new(kernel, base);
        for step in 1..=60 {
            let (offset, length) = (random.usize(..20_000), random.usize(1..9000));
            match random.u8(..5) {
                0 => {
                    assert_eq!(file.write(offset as u64, &vec![step; length]), Ok(length));
                    model.resize(model.len().max(offset + length), 0);
                    model[offset..][..length].fill(step);
                }
                1 => {
                    file.resize(offset as u64).unwrap();
                    model.resize(offset, 0);
                }
                2 => {
                    let page = file.page(offset as u64 / 4096, random.bool());
                    assert_eq!(page.is_ok(), offset / 4096 < model.len().div_ceil(4096));
                }
                _ => {
                    let mut buffer = vec![0xff; length];
                    let count = file.read(offset as u64, &mut buffer);
                    assert!(buffer[..count].iter().eq(model.iter().skip(offset).take(length)), "seed {seed}");
                }
            }
            assert!(file.borrowed().is_none_or(|bytes| bytes == model));
        }
        drop(file);
        assert!(kernel.frames.lock().is_empty());
    }
}

#[test]
fn files_leave_memory_for_programs() {
    let kernel = kernel(64);
    let mut file = Data::new(kernel, Cow::Borrowed(&[]));
    assert_eq!(file.write(0, &vec![1; 64 << 12]), Ok(60 << 12));
    assert_eq!([file.write(60 << 12, b"x"), file.write(0, b"x")], [Err(ENOSPC), Ok(1)]);
    assert_eq!(kernel.available_memory(), 4 << 12);
    assert_eq!(file.write(u64::MAX, b"x"), Err(EFBIG));
}

#[test]
fn paths_lead_where_they_do_on_linux() {
    let tree = Tree::new(kernel(64));
    tree.install(b"/usr/lib/a b", &tree.regular(Cow::Borrowed(b"x"), 0o644)).unwrap();
    for (name, target) in [("/lib", "usr/lib"), ("/usr/up", ".."), ("/usr/root", "/"), ("/loop", "loop/x")] {
        tree.install(name.as_bytes(), &tree.node(Kind::Symlink(target.into()), 0o777)).unwrap();
    }
    tree.install(b"/lib/through", &tree.regular(Cow::Borrowed(b""), 0o644)).unwrap();
    let long = "/".repeat(limits::PATH);
    for (path, expected) in [
        ("/", Ok("/")),
        ("/../..//.", Ok("/")),
        ("lib/a b", Ok("/usr/lib/a b")),
        ("/usr/lib/through", Ok("/usr/lib/through")),
        ("/lib/..", Ok("/usr")),
        ("/usr/up/usr/root/lib/", Ok("/usr/lib")),
        ("/lib/a b/", Err(ENOTDIR)),
        ("/lib/a b/..", Err(ENOTDIR)),
        ("/none/..", Err(ENOENT)),
        ("/loop", Err(ELOOP)),
        ("", Err(ENOENT)),
        (&long, Err(ENAMETOOLONG)),
    ] {
        assert_eq!(tree.get(path.as_bytes()).map(|node| node.path()), expected.map(Vec::from), "{path}");
    }
    assert!(tree.find(&tree.root, b"/loop", Last::Keep, None).unwrap().existing().unwrap().is_link());
    assert_eq!(tree.install(b"/usr", &tree.regular(Cow::Borrowed(b""), 0)), Err(EISDIR));
}

#[test]
fn a_tree_of_any_depth_can_be_dropped() {
    let tree = Tree::new(kernel(1 << 10));
    let mut directory = tree.root.clone();
    for _ in 0..100_000 {
        let (found, node) = (tree.find(&directory, b"d", Last::Keep, None).unwrap(), tree.directory(0o755));
        tree.link(&found, &node).unwrap();
        directory = node;
    }
    let deepest = alloc::sync::Arc::downgrade(&directory);
    drop((directory, tree));
    assert_eq!(deepest.strong_count(), 0);
}

#[test]
fn a_stamp_lasts_only_while_the_bytes_cannot_have_changed() {
    let new = || Data::new(kernel(64), b"abc"[..].into());
    let (mut data, mut seen) = (new(), vec![new().stamp()]);
    let mut is_fresh = |data: &mut Data| {
        let stamp = data.stamp();
        data.read(0, &mut [0; 3]);
        assert!(stamp.is_some() && data.stamp() == stamp && !seen.contains(&stamp));
        seen.push(stamp);
    };
    is_fresh(&mut data);
    for _ in 0..2 {
        data.write(0, b"x").unwrap();
        is_fresh(&mut data);
    }
    data.append(b"y").unwrap();
    is_fresh(&mut data);
    data.resize(2).unwrap();
    is_fresh(&mut data);
    let mapped = data.page(0, true).unwrap();
    assert_eq!(data.stamp(), None);
    drop(mapped);
    is_fresh(&mut data);
}
