//! The driver's own calls, with nothing of Longshore's around them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;
use longshore_runtime::{Platform, Vendor};

type Handle = usize;
type Pointers = *mut *mut c_void;
type LaunchKernel =
    unsafe extern "C" fn(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, Pointers, Pointers) -> c_int;

pub struct Raw {
    load_module: unsafe extern "C" fn(*mut Handle, *const u8) -> c_int,
    get_function: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int,
    launch: LaunchKernel,
    copy_in: unsafe extern "C" fn(u64, u64, usize, Handle) -> c_int,
    synchronize: unsafe extern "C" fn(Handle) -> c_int,
    pointer: PointerQuery,
}

enum PointerQuery {
    Cuda(unsafe extern "C" fn(u32, *const c_int, Pointers, u64) -> c_int),
    Hip(unsafe extern "C" fn(*mut [u64; 4], u64) -> c_int),
}

impl Raw {
    pub fn new(platform: &Platform) -> Self {
        let cuda = platform.vendor() == Vendor::Nvidia;
        let name = |on_cuda: &'static str, on_hip: &'static str| if cuda { on_cuda } else { on_hip }.as_bytes();
        // SAFETY: the runtime keeps this library loaded, and each type is the one in the vendor's header.
        unsafe {
            let library = Library::new(platform.library()).unwrap();
            Self {
                load_module: *library.get(name("cuModuleLoadData", "hipModuleLoadData")).unwrap(),
                get_function: *library.get(name("cuModuleGetFunction", "hipModuleGetFunction")).unwrap(),
                launch: *library.get(name("cuLaunchKernel", "hipModuleLaunchKernel")).unwrap(),
                copy_in: *library.get(name("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync")).unwrap(),
                synchronize: *library.get(name("cuStreamSynchronize", "hipStreamSynchronize")).unwrap(),
                pointer: if cuda {
                    PointerQuery::Cuda(*library.get(b"cuPointerGetAttributes").unwrap())
                } else {
                    PointerQuery::Hip(*library.get(b"hipPointerGetAttributes").unwrap())
                },
            }
        }
    }

    /// Loads `code` on the current GPU for good.
    pub fn function(&self, code: Vec<u8>, name: &CStr) -> Handle {
        let (mut module, mut function) = (0, 0);
        // SAFETY: the code is never freed, and the results go to locals.
        unsafe {
            assert_eq!((self.load_module)(&mut module, code.leak().as_ptr()), 0);
            assert_eq!((self.get_function)(&mut function, module, name.as_ptr()), 0);
        }
        function
    }

    /// Launches one thread.
    ///
    /// # Safety
    /// `parameter` is the function's, and what it points at outlives the launch.
    pub unsafe fn launch<T>(&self, function: Handle, stream: Handle, parameter: &T) {
        let mut parameters = std::ptr::from_ref(parameter).cast_mut().cast();
        // SAFETY: the caller vouches for the parameter.
        assert_eq!(unsafe { (self.launch)(function, 1, 1, 1, 1, 1, 1, 0, stream, &mut parameters, null_mut()) }, 0);
    }

    /// # Safety
    /// Both ranges outlive the copy.
    pub unsafe fn copy_in(&self, dst: u64, src: u64, bytes: usize, stream: Handle) {
        // SAFETY: the caller vouches for the ranges.
        assert_eq!(unsafe { (self.copy_in)(dst, src, bytes, stream) }, 0);
    }

    /// # Safety
    /// The stream is alive.
    pub unsafe fn synchronize(&self, stream: Handle) {
        // SAFETY: the caller vouches for the stream.
        assert_eq!(unsafe { (self.synchronize)(stream) }, 0);
    }

    /// Asks what `Device::pointer` answers: type, managed flag, owner and device address.
    pub fn pointer(&self, address: u64) -> [u64; 4] {
        let mut answer = [0u64; 4];
        // SAFETY: the drivers only look the address up, and write at most 32 bytes.
        unsafe {
            match self.pointer {
                PointerQuery::Cuda(ask) => {
                    let mut values = answer.each_mut().map(|value| std::ptr::from_mut(value).cast());
                    ask(4, [2, 8, 9, 3].as_ptr(), values.as_mut_ptr(), address)
                }
                PointerQuery::Hip(ask) => ask(&mut answer, address),
            }
        };
        answer
    }
}
