//! Packing Intel's lists, on a small clone made here. The whole-machine tests compare the real ones with perf.

use std::fs;

use bareperf_events::intel::{Cpu, Error, pack, select};
use tempfile::TempDir;

const MAP: &str = "Family-model,Version,Filename,EventType,Core Type,Native Model ID,Core Role Name\r
GenuineIntel-6-55-[01234],V1,/old.json,core,,,\r
GenuineIntel-6-55-[56789ABCDEF],V1,/absent.json,core,,,\r
GenuineIntel-6-55,V1,/mapfile.csv,uncore,,,\r
\r
GenuineIntel-18-A,V1,/old.json,hybridcore,0x20,0x000003,Atom\r
GenuineIntel-18-A,V1,/new.json,hybridcore,0x40,0x000003,Core\r
";
const OLD: &str = r#"{"Events": [
{"EventName": "INST_RETIRED.ANY", "EventCode": "0x00", "UMask": "0x01", "Counter": "Fixed counter 0", "PEBS": "0"},
{"EventName": "A.B", "EventCode": "0xB7, 0xBB", "UMask": "0x01", "MSRIndex": "0x1a6,0x1a7", "MSRValue": "0x10001",
 "Counter": "0,1", "CounterHTOff": "0,1,4", "PEBS": "1"}]}"#;
const NEW: &str = r#"{"Events": [
{"EventName": "C.D", "EventCode": "0xc4", "UMask": "0x02", "UMaskExt": "0X01", "CounterMask": "16", "Invert": "1",
 "EdgeDetect": "1", "Counter": "0,1,2", "PEBScounters": "1,2", "Precise": "1", "MSRIndex": "0x00", "MSRValue": "7"}]}"#;

fn clone_with(new: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("mapfile.csv", MAP), ("old.json", OLD), ("new.json", new)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

#[test]
fn each_core_gets_its_own_list_with_its_constraints() {
    let packed = pack(clone_with(NEW).path()).unwrap();
    let events = |family, model, stepping, core_type| {
        let events = select(&packed, Cpu { family, model, stepping, core_type, native_model: 3 }).ok()?;
        let row = |it: &bareperf_events::intel::Event| {
            format!(
                "{} {:x} {:x} {:b} {:b};",
                it.named.name, it.named.config, it.named.config1, it.counters, it.pebs_counters
            )
        };
        Some(events.iter().map(row).collect::<String>())
    };
    let (old, new) = ("inst_retired.any c0 0 0 0;a.b 1b7 10001 10011 11;", "c.d 100108402c4 0 111 110;");
    assert_eq!(events(6, 0x55, 4, 0).unwrap(), old);
    assert_eq!(events(6, 0x55, 7, 0), None);
    assert_eq!(events(18, 0xA, 0, 0x20).unwrap(), old);
    assert_eq!(events(18, 0xA, 0, 0x40).unwrap(), new);
    assert_eq!(events(18, 0xA, 0, 0).unwrap(), new);
    for length in 0..packed.len() {
        assert_eq!(select(&packed[..length], Cpu::default()), Err(Error::Damaged));
    }
}

#[test]
fn a_wrong_folder_or_file_is_named() {
    let refusal = |folder: &TempDir| pack(folder.path()).unwrap_err().to_string();
    assert!(refusal(&tempfile::tempdir().unwrap()).ends_with("it has no mapfile.csv"));
    assert!(refusal(&clone_with(&NEW[..40])).contains("new.json: not an event list: EOF"));
    assert!(
        refusal(&clone_with(&NEW.replace("0xc4", "0x1c4"))).ends_with("new.json: C.D has no valid EventCode")
    );
    assert!(refusal(&clone_with(&NEW.replace("\"1,2\"", "\"1,99\""))).ends_with("no valid PEBScounters"));
}
