//! Lets tests end the process between any two durable steps. A normal build has none of this.

/// Counts down the number in the file that `KMIRROR_CRASH_FILE` names, and aborts at zero.
pub fn point() {
    #[cfg(feature = "crash-points")]
    {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        let Some(path) = std::env::var_os("KMIRROR_CRASH_FILE") else { return };
        match std::fs::read_to_string(&path).ok().and_then(|text| text.trim().parse::<u32>().ok()) {
            Some(0) => {
                let _ = std::fs::remove_file(path);
                std::process::abort();
            }
            Some(left) => _ = std::fs::write(path, (left - 1).to_string()),
            None => {}
        }
    }
}
