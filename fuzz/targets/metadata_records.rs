#![no_main]
kmirror_fuzz::target!();
