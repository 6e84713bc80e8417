//! What the lists of `sys` expand to.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal;)*) => { $(pub const $name: $type = $value;)* };
}

/// A driver that lacks one of the later calls answers it with `CUDA_ERROR_NOT_SUPPORTED`.
macro_rules! calls {
    ($($name:ident($($argument:ty),*);)* @since $release:literal: $($later:ident($($later_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> u32,)*
            $(pub $later: unsafe extern "C" fn($($later_argument),*) -> u32,)*
        }

        impl Driver {
            #[allow(non_snake_case)]
            pub fn bind(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                $(unsafe extern "C" fn $later($(_: $later_argument),*) -> u32 {
                    CUDA_ERROR_NOT_SUPPORTED
                })*
                // SAFETY: the signatures are those of cuda.h, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($later: library.get(stringify!($later).as_bytes()).map_or($later, |it| *it),)*
                    })
                }
            }
        }
    };
}
