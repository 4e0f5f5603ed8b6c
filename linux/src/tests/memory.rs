use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::any::Any;

use fastrand::Rng;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use super::{Table, kernel};
use crate::{
    errno::ENOMEM,
    limits,
    memory::{ANYWHERE, Access, Area, Fault, LOWEST, PAGE, Place, Space},
};

/// Does as a CPU would: goes through the page table, and faults if that does not allow the access.
fn touch(space: &Space, address: u64, store: Option<u8>) -> Result<u8, Fault> {
    let table = (&*space.table as &dyn Any).downcast_ref::<Table>().unwrap();
    let walk = || table.0.lock().get(&address).copied().filter(|page| page.1.write || store.is_none());
    if walk().is_none() {
        space.fault(address, if store.is_some() { Access::Write } else { Access::Read })?;
    }
    let byte = core::ptr::with_exposed_provenance_mut::<u8>(walk().expect("the fault was resolved").0);
    // SAFETY: the fake kernel checks that mapped frames are live.
    unsafe {
        *byte = store.unwrap_or(*byte);
        Ok(*byte)
    }
}

#[test]
fn address_spaces_agree_with_a_model_that_copies_everything() {
    for seed in 0..60 {
        let (kernel, mut random) = (kernel(1 << 16), Rng::with_seed(seed));
        // Each page's protection and first byte.
        let mut spaces = vec![(Space::new(kernel).unwrap(), BTreeMap::<u64, (u32, u8)>::new())];
        for _ in 0..600 {
            let (count, chosen) = (spaces.len(), random.usize(..spaces.len()));
            let (space, model) = &mut spaces[chosen];
            let start = LOWEST + PAGE * random.u64(..16);
            let range = start..start + PAGE * random.u64(1..5);
            let pages: Vec<u64> = range.clone().step_by(PAGE as usize).collect();
            let whole = pages.iter().all(|page| model.contains_key(page));
            match random.u8(..16) {
                0 | 1 => {
                    space.map(Area::zeroed(range, ""), Place::Replacing).unwrap();
                    model.extend(pages.iter().map(|&page| (page, (PROT_READ | PROT_WRITE, 0))));
                }
                2 => {
                    space.unmap(&range).unwrap();
                    model.retain(|page, _| !range.contains(page));
                }
                3 => {
                    let protection = random.u32(..8);
                    assert_eq!(space.protect(&range, protection).is_ok(), whole);
                    model.range_mut(range).filter(|_| whole).for_each(|(_, page)| page.0 = protection);
                }
                4 => {
                    assert_eq!(space.discard(&range).is_ok(), whole);
                    model.range_mut(range).filter(|_| whole).for_each(|(_, page)| page.1 = 0);
                }
                5 => {
                    let (length, target) = (PAGE * random.u64(1..5), LOWEST + PAGE * random.u64(..16));
                    let target = random.bool().then_some(target);
                    if let Ok(new) = space.remap(&range, length, target, false) {
                        let old: Vec<_> = pages.iter().map(|page| model.remove(page).unwrap()).collect();
                        for (index, page) in (new.start..new.end).step_by(PAGE as usize).enumerate() {
                            let replaced =
                                model.insert(page, old.get(index).copied().unwrap_or((old[0].0, 0)));
                            assert!(replaced.is_none() || target.is_some());
                        }
                    }
                }
                6 if count < 4 => {
                    let child = (space.fork().unwrap(), model.clone());
                    spaces.push(child);
                }
                6 => drop(spaces.swap_remove(chosen)),
                _ => {
                    let store = random.bool().then(|| random.u8(1..));
                    let expected = match model.get(&start) {
                        None => Err(Fault::Unmapped),
                        Some((0, _)) => Err(Fault::Denied),
                        Some((rights, _)) if store.is_some() && *rights & PROT_WRITE == 0 => {
                            Err(Fault::Denied)
                        }
                        Some((_, byte)) => Ok(store.unwrap_or(*byte)),
                    };
                    assert_eq!(touch(space, start, store), expected, "seed {seed}");
                    expected.into_iter().for_each(|byte| model.get_mut(&start).unwrap().1 = byte);
                }
            }
        }
        drop(spaces);
        assert!(kernel.frames.lock().is_empty(), "seed {seed} leaked");
    }
}

#[test]
fn mappings_go_downwards_fill_gaps_and_merge() {
    let space = Space::new(kernel(16)).unwrap();
    let map =
        |pages| space.map(Area::zeroed(0..pages * PAGE, ""), Place::Within(ANYWHERE)).map(|area| area.start);
    let [first, second, third] = [1, 2, 1].map(|pages| map(pages).unwrap());
    assert_eq!([first, second, third], [1, 3, 4].map(|pages| ANYWHERE.end - pages * PAGE));
    assert_eq!(space.areas(|areas| areas.len()), 1);
    space.unmap(&(second..first)).unwrap();
    assert_eq!([map(3), map(2), map(1 << 35)], [Ok(third - 3 * PAGE), Ok(second), Err(ENOMEM)]);
}

#[test]
fn the_number_of_mappings_is_limited() {
    let space = Space::new(kernel(16)).unwrap();
    let map = |index| space.map(Area::zeroed(LOWEST * index..LOWEST * index + PAGE, ""), Place::Exactly);
    assert_eq!((1..).take_while(|&index| map(index).is_ok()).count(), limits::MAPPINGS);
}

#[test]
fn a_fault_without_memory_says_so_and_can_be_tried_again() {
    let space = Space::new(kernel(1)).unwrap();
    space.map(Area::zeroed(LOWEST..LOWEST + 2 * PAGE, ""), Place::Exactly).unwrap();
    assert_eq!(touch(&space, LOWEST, Some(1)), Ok(1));
    assert_eq!(touch(&space, LOWEST + PAGE, Some(2)), Err(Fault::OutOfMemory));
    space.unmap(&(LOWEST..LOWEST + PAGE)).unwrap();
    assert_eq!(touch(&space, LOWEST + PAGE, Some(2)), Ok(2));
}
