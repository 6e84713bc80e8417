//! Asks hwloc 2 for its XML, if the library is installed.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use libloading::Library;

type Topology = *mut c_void;

const INCLUDE_DISALLOWED: c_ulong = 1;
const BLACKLIST: c_ulong = 1;
const KEEP_NONE: c_int = 1;
const KEEP_IMPORTANT: c_int = 3;
/// They add nothing that is read, and they start GPU runtimes, open displays or move the thread from CPU to CPU.
const UNWANTED: [&CStr; 8] = [c"cuda", c"gl", c"levelzero", c"nvml", c"opencl", c"pci", c"rsmi", c"x86"];

pub fn export() -> Option<String> {
    // SAFETY: the library's initialisers are harmless, and each call is declared as in its headers. The topology is
    // used between its init and its destruction, and the text before it is freed.
    unsafe {
        // It stays loaded, since libraries that it loads may leave handlers behind.
        let library = std::mem::ManuallyDrop::new(Library::new("libhwloc.so.15").ok()?);
        macro_rules! call {
            ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
                library.get::<unsafe extern "C" fn($($type),*) $(-> $result)?>(stringify!($name).as_bytes()).ok()?($($argument),*)
            };
        }
        let mut topology = null_mut();
        (call!(hwloc_topology_init(&mut topology => *mut Topology) -> c_int) == 0).then_some(())?;
        let read = || {
            for name in UNWANTED {
                // It fails for a component that is not installed.
                call!(hwloc_topology_set_components(topology => Topology, BLACKLIST => c_ulong, name.as_ptr() => *const c_char) -> c_int);
            }
            let (mut text, mut length) = (null_mut(), 0);
            let loaded = call!(hwloc_topology_set_flags(topology => Topology, INCLUDE_DISALLOWED => c_ulong) -> c_int)
                == 0
                && call!(hwloc_topology_set_cache_types_filter(topology => Topology, KEEP_NONE => c_int) -> c_int)
                    == 0
                && call!(hwloc_topology_set_io_types_filter(topology => Topology, KEEP_IMPORTANT => c_int) -> c_int)
                    == 0
                && call!(hwloc_topology_load(topology => Topology) -> c_int) == 0
                && call!(hwloc_topology_export_xmlbuffer(
                    topology => Topology, &mut text => *mut *mut c_char, &mut length => *mut c_int, 0 => c_ulong
                ) -> c_int)
                    == 0;
            let xml = loaded.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())?;
            call!(hwloc_free_xmlbuffer(topology => Topology, text => *mut c_char));
            Some(xml)
        };
        let xml = read();
        call!(hwloc_topology_destroy(topology => Topology));
        xml
    }
}
