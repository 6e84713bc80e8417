//! Turns what plugins log into allfold's messages.

use std::ffi::{c_char, c_int, c_ulong};
use std::sync::Once;

use log::Level;

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

unsafe extern "C" {
    static mut allfold_log_wants: extern "C" fn(c_int) -> c_int;
    static mut allfold_log_write: unsafe extern "C" fn(c_int, *const c_char);
    fn allfold_log(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

fn level_of(level: c_int) -> Level {
    match level {
        2 | 4 => Level::Warn,
        1 | 3 => Level::Info,
        _ => Level::Trace,
    }
}

extern "C" fn wants(level: c_int) -> c_int {
    log::log_enabled!(level_of(level)).into()
}

unsafe extern "C" fn write(level: c_int, text: *const c_char) {
    // SAFETY: logger.c gives a string.
    log::log!(level_of(level), "{}", unsafe { crate::text(text) });
}

pub fn logger() -> Logger {
    static SET: Once = Once::new();
    // SAFETY: nothing reads these before a plugin has the logger.
    SET.call_once(|| unsafe { (allfold_log_wants, allfold_log_write) = (wants, write) });
    allfold_log
}
