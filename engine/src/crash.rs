//! Lets tests end the process between any two durable steps. A normal build has none of this.

/// Counts down the number in the file that `KMIRROR_CRASH_FILE` names, and aborts at zero. If `hold`
/// follows the number, it writes `held` instead, and waits until the file is removed.
pub fn point() {
    #[cfg(test)]
    INTERCEPTOR.with_borrow(|interceptor| interceptor.iter().for_each(|step| step()));
    #[cfg(feature = "crash-points")]
    {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        let Some(path) = std::env::var_os("KMIRROR_CRASH_FILE") else { return };
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let (number, action) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        match number.parse::<u32>().ok() {
            Some(0) if action == "hold" => {
                let _ = std::fs::write(&path, "held");
                while std::path::Path::new(&path).exists() {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
            }
            Some(0) => {
                let _ = std::fs::remove_file(path);
                std::process::abort();
            }
            Some(left) => _ = std::fs::write(path, format!("{} {action}", left - 1)),
            None => {}
        }
    }
}

#[cfg(test)]
thread_local! {
    /// What this thread calls at each point.
    pub static INTERCEPTOR: std::cell::RefCell<Option<std::rc::Rc<dyn Fn()>>> = Default::default();
}
