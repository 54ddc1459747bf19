//! Damages the files of a log, and checks that this is found, is not served, and is repaired exactly.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::*;
use crate::batch::fixtures::{Sample, concatenate, marker, plain, transactional};
use crate::batch::{HEADER_SIZE, Outcome};
use crate::log::tests::{Rig, inspect};
use crate::log::{Cursor, Pace, ReadRequest};

const END: i64 = 60;

/// Ten offsets at a time, with an aborted transaction that reaches into the next ten.
fn samples() -> Vec<Sample> {
    let round = |at: i64| {
        let large = Sample { value_size: 700, producer_id: 3, ..plain(at + 3, 4) };
        let all =
            [plain(at, 2), marker(at + 2, 9, Outcome::Abort), large, transactional(at + 7, 3, 9)];
        all.map(|sample| Sample { epoch: (at / 20) as i32, ..sample })
    };
    (0..END).step_by(10).flat_map(round).collect()
}

/// Two sealed segments and an active one.
fn filled() -> Rig {
    let rig = Rig::new(9000);
    samples().chunks(1).for_each(|one| rig.append(one));
    rig.log.sync(Thoroughness::Complete).unwrap();
    assert_eq!(rig.log.contents().sealed.len(), 2);
    rig
}

fn files(rig: &Rig) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(&rig.log.directory).unwrap().map(|entry| entry.unwrap().path());
    let of_segments = paths.filter(|path| path.file_name().unwrap().as_encoded_bytes()[0] == b'0');
    of_segments.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// What another mirror gets, up to the first error.
fn serve(rig: &Rig) -> Vec<u8> {
    let (mut served, mut offset, mut cursor) = (Vec::new(), 0, Cursor::checking());
    loop {
        let request = ReadRequest { offset, max_bytes: 3000, at_least_one: true, committed: false };
        match rig.log.read(request, &mut cursor, Pace::Patient) {
            Ok(read) if !read.records.is_empty() => {
                served.extend_from_slice(&read.records);
                offset = read.next_offset;
            }
            _ => return served,
        }
    }
}

fn mend(rig: &Rig, source: &[Sample]) -> Result<(), MendError> {
    for base in rig.log.damaged_segments() {
        let mut mending = rig.log.mend(base, false)?;
        loop {
            match mending.advance()? {
                Need::Time => {}
                Need::Batches(_) => {
                    mending.fill(&concatenate(source), ProducerIdMap::between("east", "west"))?;
                }
                Need::Finish => break mending.finish()?,
            }
        }
    }
    Ok(())
}

#[track_caller]
fn assert_repaired(rig: &Rig, before: &BTreeMap<PathBuf, Vec<u8>>, case: &str) {
    assert!(!rig.log.damage().is_empty(), "{case} is not found");
    mend(rig, &samples()).unwrap_or_else(|error| panic!("{case}: {error}"));
    assert_eq!(inspect(&rig.log), [""; 0], "{case}");
    let after = files(rig);
    assert!(before.iter().all(|(path, bytes)| after[path] == *bytes), "{case} is not undone");
}

#[test]
fn a_flipped_bit_anywhere_in_a_batch_is_found_held_back_and_repaired() {
    let rig = filled();
    let (before, whole) = (files(&rig), serve(&rig));
    let mut turn = 0;
    for (path, bytes) in before.iter().filter(|(path, _)| path.extension().unwrap() == files::LOG) {
        let sizes = batch::batches(bytes).map(|batch| batch.unwrap().header.size);
        let ends: Vec<_> =
            sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        // The first batch of a segment, one in its middle and its last.
        for start in [ends[0], ends[ends.len() / 2], ends[ends.len() - 1]] {
            let header = (0..=HEADER_SIZE).map(|byte| (byte, None));
            for (byte, bit) in header.chain((0..8).map(|bit| (7, Some(bit)))) {
                turn += 1;
                let (mut flipped, bit) = (bytes.clone(), bit.unwrap_or(turn % 8));
                flipped[start + byte] ^= 1 << bit;
                fs::write(path, flipped).unwrap();
                let case = format!("bit {bit} of byte {byte} after {start} in {}", path.display());
                let served = serve(&rig);
                assert!(
                    served.len() < whole.len() && whole.starts_with(&served),
                    "{case} is served"
                );
                assert!(
                    !std::mem::take(&mut rig.log.contents().summary.damage).is_empty(),
                    "{case}"
                );
                inspect(&rig.log);
                assert_repaired(&rig, &before, &case);
            }
        }
    }
}

#[test]
fn a_wrong_index_is_found_misleads_no_reader_and_is_written_anew() {
    let rig = filled();
    let before = files(&rig);
    for (path, bytes) in &before {
        let extension = path.extension().unwrap().to_str().unwrap();
        // The version of a transaction index's entry is never read.
        let first = if extension == files::ABORTED { 2 } else { 0 };
        for byte in (first..bytes.len().min(34)).filter(|_| extension.ends_with("index")) {
            let mut flipped = bytes.clone();
            flipped[byte] ^= 1 << (byte % 8);
            fs::write(path, flipped).unwrap();
            for offset in (0..END).filter(|_| extension == "index") {
                let records = rig.read(offset, 1, false, &mut Cursor::default()).records;
                let header = Header::parse(&records).unwrap().unwrap();
                assert!((header.base_offset..=header.last_offset).contains(&offset));
            }
            inspect(&rig.log);
            let request =
                ReadRequest { offset: 0, max_bytes: 1, at_least_one: true, committed: true };
            let committed = rig.log.read(request, &mut Cursor::default(), Pace::Patient);
            assert_eq!(committed.is_err(), extension == files::ABORTED);
            assert_repaired(&rig, &before, &format!("byte {byte} of {}", path.display()));
        }
    }
}

#[test]
fn a_segment_that_is_lost_or_cut_off_leaves_a_log_that_opens_and_says_so() {
    for (segment, keeps) in [(0, None), (1, Some(0)), (1, Some(500)), (2, None), (2, Some(500))] {
        let mut rig = filled();
        let (before, (base, _)) =
            (files(&rig), rig.log.contents().segments().nth(segment).unwrap());
        let path = files::segment_file(&rig.log.directory, base, files::LOG);
        match keeps {
            None => fs::remove_file(&path).unwrap(),
            Some(len) => fs::write(&path, &before[&path][..len]).unwrap(),
        }
        rig.restart();
        assert_eq!(rig.log.bounds().end, END);
        // Recovery reads no sealed segment.
        if (segment, keeps) == (1, Some(500)) {
            inspect(&rig.log);
            rig.log.sync(Thoroughness::Routine).unwrap();
        }
        rig.restart();
        assert_repaired(&rig, &before, &format!("{keeps:?} bytes of segment {segment}"));
    }
}

#[test]
fn a_hidden_segment_does_not_stand_in_for_a_lost_one() {
    let mut rig = filled();
    let (before, base) = (files(&rig), rig.log.contents().sealed[1].base_offset);
    rig.log.advance_start(base);
    rig.log.sync(Thoroughness::Routine).unwrap();
    fs::remove_file(files::segment_file(&rig.log.directory, base, files::LOG)).unwrap();
    rig.restart();
    assert_repaired(&rig, &before, "the first visible segment");
}

#[test]
fn a_repair_takes_no_batch_that_the_source_has_written_since() {
    let rig = filled();
    let path = files::segment_file(&rig.log.directory, 0, files::LOG);
    let mut bytes = fs::read(&path).unwrap();
    bytes[100] ^= 1;
    fs::write(&path, &bytes).unwrap();
    inspect(&rig.log);
    for source in [Sample { epoch: 5, ..plain(0, 2) }, plain(0, 3)] {
        assert!(matches!(mend(&rig, &[source]), Err(MendError::Diverged(0))));
    }
    assert!(matches!(mend(&rig, &[plain(1, 1), plain(2, 1)]), Err(MendError::Inexact(_))));
    assert_eq!((fs::read(&path).unwrap(), rig.log.damage().len()), (bytes, 1));

    rig.log.advance_start(2);
    assert!(rig.log.damage().is_empty());
}

#[test]
fn a_cut_saves_damage_as_it_is_and_says_where() {
    let rig = filled();
    let base = rig.log.contents().summary.active.base_offset;
    let path = files::segment_file(&rig.log.directory, base, files::LOG);
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, &bytes).unwrap();
    let saved = rig.log.measure_cut(Some(END - 3), usize::MAX).unwrap().unwrap().saved_in;
    rig.log.blocking_writer().cut(Some(END - 3)).unwrap();
    assert!(fs::read_to_string(saved.join("damage.txt")).unwrap().contains("from offset 57"));
    assert!(bytes.ends_with(&fs::read(files::segment_file(&saved, END - 3, files::LOG)).unwrap()));
    assert!(rig.log.damage().is_empty());
}
