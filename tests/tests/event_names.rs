//! Intel's published event lists: each event loads, and encodes as Linux's `perf` encodes it.
//!
//! `perf` needs no PMU for this. It is shown a made-up sysfs and CPU model, and prints each attribute
//! before it fails to open it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bareperf_tests::{bareperf, event_data, perf, scratch, skip};
use events::intel::{self, Cpu};

/// Each list, a CPU model that uses it, and on a hybrid its PMU and native model.
const LISTS: [(&str, u32, &str, u32); 14] = [
    ("HSW/events/haswell_core.json", 0x3C, "cpu", 0),
    ("SKL/events/skylake_core.json", 0x5E, "cpu", 0),
    ("SKX/events/skylakex_core.json", 0x55, "cpu", 0),
    ("ICL/events/icelake_core.json", 0x7E, "cpu", 0),
    ("ICX/events/icelakex_core.json", 0x6A, "cpu", 0),
    ("TGL/events/tigerlake_core.json", 0x8C, "cpu", 0),
    ("SPR/events/sapphirerapids_core.json", 0x8F, "cpu", 0),
    ("GNR/events/graniterapids_core.json", 0xAD, "cpu", 0),
    ("ADL/events/alderlake_goldencove_core.json", 0x97, "cpu_core", 1),
    ("ADL/events/alderlake_gracemont_core.json", 0x97, "cpu_atom", 1),
    ("MTL/events/meteorlake_redwoodcove_core.json", 0xAA, "cpu_core", 2),
    ("MTL/events/meteorlake_crestmont_core.json", 0xAA, "cpu_atom", 2),
    ("LNL/events/lunarlake_lioncove_core.json", 0xBD, "cpu_core", 3),
    ("LNL/events/lunarlake_skymont_core.json", 0xBD, "cpu_atom", 3),
];

/// The format files that Linux gives Intel's newest cores.
const FORMATS: &str = "event=config:0-7 umask=config:8-15,40-47 edge=config:18 any=config:21 inv=config:23 \
    cmask=config:24-31 eq=config:36 ldlat=config1:0-15 offcore_rsp=config1:0-63 frontend=config1:0-23";

/// The `config` and `config1` that perf gives each of its own names for that PMU.
fn perfs_encodings(model: u32, pmu: &str) -> BTreeMap<String, (u64, u64)> {
    let sysfs = scratch();
    let folder = sysfs.path().join("bus/event_source/devices").join(pmu);
    fs::create_dir_all(folder.join("format")).unwrap();
    // No kernel has a PMU of this type, so nothing is opened even on a host that could count.
    fs::write(folder.join("type"), "424242\n").unwrap();
    fs::write(folder.join("cpus"), "0\n").unwrap();
    for (name, bits) in FORMATS.split_whitespace().filter_map(|format| format.split_once('=')) {
        fs::write(folder.join("format").join(name), format!("{bits}\n")).unwrap();
    }
    let perf = |words: &str| {
        perf(words).env("SYSFS_PATH", sysfs.path()).env("PERF_CPUID", format!("GenuineIntel-6-{model:X}-4"))
    };
    let listed = perf("list --raw-dump pmu").ok().text();
    let names: Vec<_> = listed.split_whitespace().filter(|name| name.contains('.')).collect();
    // `config2` numbers the attributes, since perf prints one again for each way that it retries.
    let events = names.iter().zip(1..).map(|(name, number)| format!("{pmu}/{name},config2={number}/"));
    let printed = perf("stat -vv -e").arg(events.collect::<Vec<_>>().join(",")).arg("true").run().stderr;
    let encodings = printed.split("perf_event_attr:").skip(1).map(|attr| {
        let field = |label: &str| {
            let value = attr.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
            value.map_or(0, |value| u64::from_str_radix(value.trim_start_matches("0x"), 16).unwrap())
        };
        (names[field("config2 }") as usize - 1].to_owned(), (field("  config "), field("config1 }")))
    });
    encodings.collect()
}

fn published_names(list: &Path) -> Vec<String> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(list).unwrap()).unwrap();
    json["Events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["EventName"].as_str().unwrap().to_lowercase())
        .collect()
}

#[test]
fn every_published_event_loads_and_encodes_as_perf_does() {
    let Some(folder) = event_data() else { return skip("Intel's event lists are not there") };
    let packed = intel::pack(&folder).unwrap();
    let mut differences = Vec::new();
    for (list, model, pmu, native_model) in LISTS {
        let core_type =
            [("cpu_core", 0x40), ("cpu_atom", 0x20)].iter().find(|it| it.0 == pmu).map_or(0, |it| it.1);
        let ours =
            intel::select(&packed, Cpu { family: 6, model, stepping: 4, core_type, native_model }).unwrap();
        let names: Vec<_> = ours.iter().map(|event| event.named.name.clone()).collect();
        assert_eq!(names, published_names(&folder.join(list)), "{list}");

        let theirs = perfs_encodings(model, pmu);
        let shared: Vec<_> =
            ours.iter().filter_map(|it| Some((&it.named, *theirs.get(&*it.named.name)?))).collect();
        println!("{list}: {} events, {} known to perf", ours.len(), shared.len());
        assert!(shared.len() > ours.len() * 3 / 4, "perf knows too few of {list}");
        for (ours, theirs) in
            shared.into_iter().filter(|(ours, theirs)| (ours.config, ours.config1) != *theirs)
        {
            differences.push(format!(
                "{list}: {} is {:x?}, not {theirs:x?}",
                ours.name,
                (ours.config, ours.config1)
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_published_name_counts_on_the_one_pmu_that_has_it() {
    let Some(folder) = event_data() else { return skip("Intel's event lists are not there") };
    let stat =
        "stat -a -x, -e MEM_UOPS_RETIRED:ALL_LOADS:u,cpu_atom/r81d0/u,uops_dispatched.port_0 loop 1000";
    bareperf("--cpu meteorlake").words(stat).fails("--event-data");
    let output = bareperf("--cpu meteorlake --event-data").arg(folder).words(stat).ok();
    assert_eq!(output.count("cpu_atom/MEM_UOPS_RETIRED.ALL_LOADS/u"), output.count("cpu_atom/r81d0/u"));
    assert!(output.stderr.contains("<not supported>,,cpu_core/uops_dispatched.port_0/"), "{output}");
    assert!(!output.stderr.contains("cpu_core/MEM_UOPS"), "{output}");
}

#[test]
fn info_says_when_the_lists_have_none_for_the_cpu() {
    let Some(folder) = event_data() else { return skip("Intel's event lists are not there") };
    let partial = scratch();
    for name in ["mapfile.csv", "SKL"] {
        std::os::unix::fs::symlink(folder.join(name), partial.path().join(name)).unwrap();
    }
    let text = bareperf("--cpu icelake --event-data").arg(partial.path()).arg("info").ok().text();
    assert!(text.contains("no list for family 6, model 0x6A"), "{text}");
}
