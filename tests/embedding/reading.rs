//! `Reader`, beside a stock consumer, and on a log that changes under it.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use kmirror_engine::admin::{AddTopicsToMirror, DescribeMirrors};
use kmirror_engine::{Node, ReadError, Record, Wait};
use kmirror_harness::{Client, Cluster, Isolation, Producer, Release, wait_for, wait_until};

use super::{Host, add, attach, call, config, create, done, failover, read_until, values_until};
use crate::fixtures::{self, source_with};

const MOMENT: Duration = Duration::from_millis(20);

/// Whether the stock consumer's `text` stands for `bytes`. It gives long ones only as a length and a hash.
fn shows(text: Option<&String>, bytes: Option<&[u8]>) -> bool {
    match text.zip(bytes) {
        Some((text, bytes)) if bytes.len() > 200 => text.contains(&bytes.len().to_string()),
        Some((text, bytes)) => text.chars().eq(bytes.iter().copied().map(char::from)),
        None => text.is_none() && bytes.is_none(),
    }
}

fn is_same(stock: &kmirror_harness::Record, read: &Record<'_>) -> bool {
    (stock.offset, stock.timestamp) == (read.offset, read.timestamp)
        && shows(stock.key.as_ref(), read.key)
        && shows(stock.value.as_ref(), read.value)
        && stock.headers.len() == read.headers().count()
        && (stock.headers.iter().zip(read.headers())).all(|(stock, (key, value))| {
            shows(Some(&stock.0), Some(key)) && shows(stock.1.as_ref(), value)
        })
}

#[test]
fn a_reader_gets_what_a_read_committed_consumer_gets_from_any_offset() {
    let kafka = Cluster::shared(Release::LATEST);
    let source = kafka.client();
    let topics = [("embedded-codecs", 2), ("embedded-transactions", 2), ("embedded-trimmed", 1)];
    fixtures::write_codecs(&source, topics[0].0);
    fixtures::write_transactions(&source, topics[1].0);
    fixtures::write_trimmed(&source, topics[2].0);
    let host = Host::start(&[("log.segment.bytes", "10000")]);
    attach(&host, kafka.address(), &topics.map(|(topic, ..)| topic).join(","));

    for (topic, partition) in topics.iter().flat_map(|it| (0..it.1).map(|index| (it.0, index))) {
        let end = source.end_offset(topic, partition, Isolation::Uncommitted);
        let read = || source.read(topic, partition, Isolation::Committed);
        let view = wait_for("the markers", read, |view| view.end >= end);
        for from in [None].into_iter().chain((view.start..view.end).step_by(7).map(Some)) {
            let mut reader = host.reader(topic, partition).unwrap();
            from.into_iter().for_each(|offset| reader.seek(offset));
            let mut expected = view.records.iter().filter(|it| Some(it.offset) >= from);
            read_until(&mut reader, view.end, |record| {
                let stock = expected.next().unwrap();
                assert!(is_same(stock, &record), "{topic} from {from:?}: {stock:?}, {record:?}");
            });
            assert_eq!(expected.next(), None, "{topic} from {from:?}");
            assert_eq!(reader.offsets(), Some(view.start..view.end));
        }
    }

    // The way to a sealed segment leads through another thread, which a caller need not wait for.
    let mut reader = host.reader("embedded-codecs", 0).unwrap();
    wait_until("an impatient read", || reader.read().wait_timeout(Duration::ZERO).is_some());

    let mut reader = host.reader("embedded-trimmed", 0).unwrap();
    reader.seek(12);
    let error = done(reader.read()).unwrap_err();
    assert_eq!(error, ReadError::OutOfRange { position: 12, offsets: 13..30 });
}

#[test]
fn open_transactions_hold_a_reader_until_a_failover_aborts_them() {
    let topic = "embedded-open";
    let (kafka, source) = source_with(topic, 1);
    let open = fixtures::write_unfinished(&source, topic);
    let host = Host::start(&[]);
    let mut reader = host.reader(topic, 0).unwrap();
    create(
        &host,
        &[("bootstrap.servers", kafka.address()), ("isolation.level", "read_uncommitted")],
    );
    call(&host, &add(topic));
    let describe = || call(&host, &DescribeMirrors::default());
    wait_for("the copy", describe, |rows| rows[0].destination_offset == Some(9));

    assert_eq!(values_until(&mut reader, 2), ["committed"]);
    assert!(reader.read().wait_timeout(MOMENT).is_none());
    call(&host, &failover());
    // The cut at 7 is past the reader, and a marker follows it.
    assert_eq!(values_until(&mut reader, 8), ["plain"]);
    open.iter().for_each(Producer::abort);
}

#[test]
fn a_reader_waits_for_its_topic_and_its_position_and_shares_the_logs_pages() {
    let (source, copy) = (Host::with_orders(&["a"]), Host::start(&[]));
    let [mut first, mut later] = [(); 2].map(|()| copy.reader("orders", 0).unwrap());
    later.seek(2);
    assert!(first.read().wait_timeout(MOMENT).is_none() && first.offsets().is_none());
    std::thread::scope(|scope| {
        let readers = [&mut first, &mut later].map(|it| scope.spawn(|| values_until(it, 3)));
        attach(&copy, source.listener(), "orders");
        source.write(&["b", "c"]);
        assert_eq!(readers.map(|it| it.join().unwrap().concat()), ["abc", "c"]);
    });

    first.seek(0);
    let batches = done(first.read()).unwrap();
    let records = batches.iter().next().unwrap().records().unwrap();
    let address = records.iter().next().unwrap().unwrap().value.unwrap().as_ptr().addr();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let start = |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    let map = maps.lines().rfind(|line| start(line) <= address).unwrap();
    assert!(map.ends_with("orders-0/00000000000000000000.log"), "{map}");

    // Nothing will bring a log of the node's own to a position that it has not reached.
    let mut beyond = source.reader("orders", 0).unwrap();
    beyond.seek(4);
    let error = done(beyond.read()).unwrap_err();
    assert_eq!(error, ReadError::OutOfRange { position: 4, offsets: 0..3 });
}

#[test]
fn a_cut_is_an_error_and_batches_outlast_both_it_and_their_node() {
    let (old, new) = (Host::with_orders(&["shared"]), Host::start(&[]));
    attach(&new, old.listener(), "orders");
    values_until(&mut new.reader("orders", 0).unwrap(), 1);
    call(&new, &failover());
    let stranded = "stranded".repeat(2000);
    old.write(&[&stranded]);
    new.write(&["after", "failover"]);

    let mut reader = old.reader("orders", 0).unwrap();
    let held = done(reader.read()).unwrap();
    create(&old, &[("bootstrap.servers", &new.listener().to_string())]);
    call(&old, &AddTopicsToMirror { truncate: true, ..add("orders") });
    // The log is now longer than before, so only its epochs tell.
    assert_eq!(values_until(&mut old.reader("orders", 0).unwrap(), 3).len(), 3);
    assert_eq!(done(reader.read()).unwrap_err(), ReadError::Cut { offset: 1 });
    reader.seek(1);
    assert_eq!(values_until(&mut reader, 3), ["after", "failover"]);

    let Host { node, home } = old;
    node.stop().unwrap();
    assert_eq!(done(reader.read()).unwrap_err(), ReadError::Stopped);
    let refusal = Node::start(config(&home, &[]), None).err().unwrap();
    assert!(refusal.to_string().contains("in use"), "{refusal}");
    let records = held.iter().last().unwrap().records().unwrap();
    assert_eq!(records.iter().next().unwrap().unwrap().value, Some(stranded.as_bytes()));
    drop(held);
    Node::start(config(&home, &[]), None).unwrap();
}

#[test]
fn damage_and_a_deleted_topic_are_errors() {
    let host = Host::with_orders(&["sound", "flipped"]);
    let path = host.home.path().join("orders-0/00000000000000000000.log");
    let file = std::fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_at(b"?", file.metadata().unwrap().len() - 2).unwrap();

    let mut reader = host.reader("orders", 0).unwrap();
    assert_eq!(values_until(&mut reader, 1), ["sound"]);
    let error = done(reader.read()).unwrap_err();
    assert!(error.to_string().contains("is damaged from offset 1"), "{error}");

    Client::connect(&host.listener().to_string()).delete_topic("orders");
    done(host.client().create_topic("orders", 1)).unwrap();
    assert_eq!(done(reader.read()).unwrap_err(), ReadError::Deleted);
}
