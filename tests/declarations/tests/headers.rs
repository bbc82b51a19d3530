//! The driver's declarations against each release's headers. `scripts/check-declarations` runs these.

use std::path::Path;

use longshore_declarations::Headers;

const CUDA: &str = include_str!("../../../crates/longshore-driver/src/cuda/sys.rs");
const HIP: &str = include_str!("../../../crates/longshore-driver/src/hip/sys.rs");

fn headers(name: String, major: u32, includes: &str) -> Headers {
    let root = std::env::var_os("LONGSHORE_TEST_HEADERS").expect("scripts/check-declarations sets this");
    Headers {
        folder: Path::new(&root).join(name),
        major,
        includes: includes.into(),
        renamed: vec![("Strings", "const char* const*")],
        may_lack: Vec::new(),
        truncated: Vec::new(),
    }
}

fn cuda(major: u32, minor: u32) -> Headers {
    // The macro has cuda.h declare every version of each function, as the library exports them.
    let includes = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include <nvrtc.h>\n";
    let mut headers = headers(format!("cuda-{major}.{minor}"), major, includes);
    headers.renamed.extend([
        ("RawContext", "CUcontext"),
        ("RawStream", "CUstream"),
        ("RawEvent", "CUevent"),
        ("RawModule", "CUmodule"),
        ("RawFunction", "CUfunction"),
        ("RawProgram", "nvrtcProgram"),
        ("CaptureMode", "CUstreamCaptureMode"),
    ]);
    if (major, minor) < (12, 8) {
        headers.may_lack.extend(["CUmemcpyAttributes", "CU_MEMCPY_SRC_ACCESS_ORDER_"]);
    }
    headers
}

fn hip(major: u32, minor: u32) -> Headers {
    let includes = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n\
                    #include <hip/hip_runtime_api.h>\n#include <hsa/hsa_ext_amd.h>\n";
    let mut headers = headers(format!("hip-{major}.{minor}"), major, includes);
    headers.truncated.push("hsa_amd_pointer_info_t");
    headers.renamed.extend([
        ("RawStream", "hipStream_t"),
        ("RawEvent", "hipEvent_t"),
        ("RawModule", "hipModule_t"),
        ("RawFunction", "hipFunction_t"),
        ("RawProgram", "hiprtcProgram"),
        ("CaptureMode", "hipStreamCaptureMode"),
    ]);
    if major == 5 {
        headers.renamed.push(("hipPointerAttribute_t.type", "memoryType"));
        headers.may_lack.push("hipEventDisableSystemFence");
    } else {
        // The plain symbol keeps the struct of HIP 5, which these headers declare under another name.
        headers.includes += "#include <hip/hip_deprecated.h>\n#undef hipGetDeviceProperties\n\
                             decltype(hipGetDevicePropertiesR0000) hipGetDeviceProperties;\n";
        headers.renamed.push(("hipDeviceProp_t", "hipDeviceProp_tR0000"));
    }
    if major < 7 {
        headers.includes += "#include <hip/hiprtc.h>\n#include <amd_comgr.h>\n";
        headers.may_lack.push("HSA_EXT_POINTER_TYPE_HSA_VMEM");
    } else {
        headers.may_lack.extend(["hiprtc", "amd_comgr"]); // Triton ships neither header.
    }
    headers
}

fn assert_all_agree(rust: &str, releases: &[Headers]) {
    let lacking = releases.iter().map(|headers| {
        headers.check(rust).unwrap_or_else(|errors| panic!("against {}:\n{errors}", headers.folder.display()))
    });
    let unchecked = lacking.reduce(|a, b| &a & &b).unwrap();
    assert!(unchecked.is_empty(), "no release has {unchecked:?}");
}

#[test]
#[ignore = "needs the vendors' headers: run scripts/check-declarations"]
fn cuda_declarations_match_the_headers() {
    assert_all_agree(CUDA, &[cuda(12, 0), cuda(12, 9), cuda(13, 0)]);
}

#[test]
#[ignore = "needs the vendors' headers: run scripts/check-declarations"]
fn hip_declarations_match_the_headers() {
    assert_all_agree(HIP, &[hip(5, 2), hip(6, 1), hip(7, 1)]);
}

#[test]
#[ignore = "needs the vendors' headers: run scripts/check-declarations"]
fn a_wrong_declaration_is_caught() {
    let (cuda, hip) = (cuda(13, 0), hip(6, 1));
    let mistakes = [
        (&hip, HIP, "hipErrorNotReady: c_int = 600", "hipErrorNotReady: c_int = 601", "hipErrorNotReady differs"),
        (&hip, HIP, "hipMemoryTypeDevice: 2", "hipMemoryTypeDevice: 1", "hipMemoryTypeDevice differs"),
        (&hip, HIP, "pub isManaged: c_int", "pub isManaged: u8", "hipPointerAttribute_t.isManaged differs"),
        (&hip, HIP, "_before: [u8; 132]", "_before: [u8; 128]", "hipDeviceProp_t.gcnArchName differs"),
        (&hip, HIP, "_after: [u8; 140]", "_after: [u8; 132]", "the size of hipDeviceProp_t differs"),
        (&hip, HIP, "event: RawEvent, stream: RawStream", "a: RawStream, b: RawEvent", "hipEventRecord differs"),
        (&hip, HIP, "bytes: usize, kind: c_int", "bytes: usize", "hipMemcpyAsync differs"),
        (&hip, HIP, "fn hipFree(", "fn hipRelease(", "hipRelease"),
        (&cuda, CUDA, "ms: *mut f32", "ms: *mut u32", "cuEventElapsedTime differs"),
        (&cuda, CUDA, "fn cuMemAlloc_v2(", "fn cuMemAlloc(", "cuMemAlloc differs"),
    ];
    for (headers, rust, right, wrong, report) in mistakes {
        let errors = headers.check(&rust.replace(right, wrong)).expect_err(wrong);
        assert!(errors.contains(report), "{wrong}: {errors}");
    }
}
