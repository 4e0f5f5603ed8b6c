//! Bundles, messages and words.

use bareperf_link::bundle::{self, ALIGN, Bundle, Entry, Kind, Manifest};
use bareperf_link::message::{self, Decoder, ToHost};
use bareperf_link::words::{self, Line};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn bundle_of(files: &[&[u8]]) -> Vec<u8> {
    let entry = |(index, contents): (usize, &&[u8])| Entry {
        path: format!("/{index}"),
        kind: Kind::File { size: contents.len() as u64, executable: false, host_path: None, digest: None },
    };
    let mut bytes =
        Manifest { entries: files.iter().enumerate().map(entry).collect(), ..Manifest::default() }.header();
    for contents in files {
        bytes.resize(bytes.len().next_multiple_of(ALIGN as usize), 0);
        bytes.extend(*contents);
    }
    bytes
}

#[test]
fn a_bundles_files_are_borrowed_at_page_boundaries() {
    let files: [&[u8]; 3] = [&[1; 5000], &[], b"last"];
    let bytes = bundle_of(&files);
    let bundle = Bundle::parse(&bytes).unwrap();
    assert!(bundle.entries().map(|(_, contents)| contents).eq(files));
    assert_eq!(bundle.file("/2").unwrap().as_ptr(), bytes[3 * 4096..].as_ptr());
}

#[test]
fn a_bad_bundle_is_refused_with_its_cause() {
    let good = bundle_of(&[b"file"]);
    let flipped = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 2;
        Bundle::parse(&bytes).unwrap_err()
    };
    assert_eq!(flipped(0), bundle::Error::NotABundle);
    assert_eq!(flipped(8), bundle::Error::Version(bundle::VERSION ^ 2));
    assert_eq!(flipped(26), bundle::Error::Damaged);
    for length in 8..good.len() {
        assert_eq!(Bundle::parse(&good[..length]).unwrap_err(), bundle::Error::Truncated);
    }
}

#[test]
fn the_messages_that_every_version_shares_keep_their_bytes() {
    for (message, body) in
        [(ToHost::Stdout, &[0][..]), (ToHost::Stderr, &[1]), (ToHost::Exit(200), &[2, 200])]
    {
        let mut frame = Vec::new();
        message::encode(&message, &[], &mut frame);
        assert_eq!(&frame[8..], body);
    }
}

#[test]
fn no_damaged_frame_is_taken() {
    let mut good = Vec::new();
    message::encode(&ToHost::Stdout, b"output", &mut good);
    for bit in 0..good.len() * 8 {
        let (mut frame, mut decoder) = (good.clone(), Decoder::default());
        frame[bit / 8] ^= 1 << (bit % 8);
        decoder.feed(&frame);
        assert!(!matches!(decoder.take::<ToHost>(), Ok(Some(_))), "bit {bit}");
    }
}

#[test]
fn words_split_as_in_a_shell() {
    let split = |text| words::split(text).map(|Line { words, background }| (words.join("|"), background));
    assert_eq!(
        split(" run\ta  'b c'\"d\\\"\\e\" f\\ g '' # note"),
        Ok(("run|a|b cd\"\\e|f g|".into(), false))
    );
    assert_eq!(split("stat -e {a,b}:u#1 x& # later"), Ok(("stat|-e|{a,b}:u#1|x".into(), true)));
    assert_eq!(split("run sh -c 'a | b &'"), Ok(("run|sh|-c|a | b &".into(), false)));
    assert_eq!(split("run é 'a"), Err(words::Error::OpenQuote(7)));
    assert_eq!(split("run a \\"), Err(words::Error::Backslash));
    assert_eq!(split("run a > b"), Err(words::Error::Operator('>', 7)));
    assert_eq!(split("a && b"), Err(words::Error::Operator('&', 3)));
    assert_eq!(split("&"), Err(words::Error::Operator('&', 1)));
}

#[test]
fn a_script_has_the_same_lines_from_any_editor() {
    for text in ["a\n\nb\n", "\u{feff}a\r\n\r\nb\r\n", "a\r\rb"] {
        assert_eq!(words::script(text).collect::<Vec<_>>(), [(1, "a"), (2, ""), (3, "b")], "{text:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn quoted_words_come_back(words in prop::collection::vec(".*", 0..5)) {
        let quoted: Vec<_> = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        prop_assert_eq!(words::split(&quoted.join(" ")), Ok(Line { words, background: false }));
    }

    #[test]
    fn output_that_looks_like_messages_stays_output(noise in prop::collection::vec(any::<u8>(), 0..50), cut in 1..40usize) {
        let (mut data, mut stream) = (noise, Vec::new());
        message::encode(&ToHost::Exit(0), &[], &mut data);
        (0..3).for_each(|_| message::encode(&ToHost::Stdout, &data, &mut stream));
        let (mut decoder, mut count) = (Decoder::default(), 0);
        for piece in stream.chunks(cut) {
            decoder.feed(piece);
            while let Some(taken) = decoder.take().unwrap() {
                prop_assert_eq!(taken, (ToHost::Stdout, &data[..]));
                count += 1;
            }
        }
        prop_assert_eq!(count, 3);
    }
}
