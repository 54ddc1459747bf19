//! Warns of a limit of the kernel's before a node runs into it. `docs/running.md` has the measurements.

use kmirror_io::limits;

/// Beside clients: listeners, the files that the pool is working on, and a source's brokers.
const SPARE_FILES: u64 = 512;
/// A ring, its event queue, and connections to the source.
const SHARD_FILES: u64 = 64;
/// Beside the logs' active segments: threads, the heap, and the sealed segments that are being read.
const SPARE_MAPS: u64 = 5000;

/// Most appends open their file, so clients that take every descriptor stop the mirrors.
pub fn check_files(client_sockets: usize, shards: usize) {
    let own = SPARE_FILES + limits::kept_files_max() + shards as u64 * SHARD_FILES;
    let needed = client_sockets as u64 + own;
    if let Some(limit) = limits::files_max().filter(|&limit| limit < needed) {
        tracing::warn!(
            "the limit on open files is {limit}, and with all the clients that max.connections allows the node \
             needs {needed}; raise it (ulimit -n, or LimitNOFILE in a systemd unit), or lower max.connections"
        );
    }
}

/// Each log that holds records keeps one map.
pub fn check_maps(logs: usize) {
    let needed = logs as u64 + SPARE_MAPS;
    if let Some(limit) = limits::maps_max().filter(|&limit| limit < needed) {
        tracing::warn!(
            "vm.max_map_count is {limit}, and {logs} partitions need up to {needed} memory maps; raise it with \
             `sysctl -w vm.max_map_count={}`, and in /etc/sysctl.d",
            (2 * needed).next_power_of_two()
        );
    }
}
