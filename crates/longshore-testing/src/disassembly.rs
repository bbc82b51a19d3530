//! An AMD code object's instructions, as the disassembler in ROCm's comgr prints them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};

use longshore_runtime::{Platform, Vendor};

/// The kernel's instructions. Each comes after all that can lead to it, loops aside, wherever the compiler put it.
pub fn instructions(code_object: &[u8], architecture: &str) -> Vec<String> {
    let listing = disassemble(text_section(code_object), architecture);
    let mut unvisited = listing.clone();
    let (mut finished, mut stack) = (Vec::new(), vec![(0, false)]);
    while let Some((address, is_finished)) = stack.pop() {
        if is_finished {
            finished.push(listing[&address].0.clone());
        } else if let Some((text, next)) = unvisited.remove(&address) {
            stack.push((address, true));
            stack.extend(successors(&text, next).into_iter().map(|successor| (successor, false)));
        }
    }
    finished.reverse();
    finished
}

fn successors(instruction: &str, next: usize) -> Vec<usize> {
    let (operation, operand) = instruction.split_once(' ').unwrap_or((instruction, ""));
    let target = || next.wrapping_add_signed(4 * isize::from(operand.parse::<u16>().unwrap() as i16));
    match operation {
        "s_endpgm" => vec![],
        "s_branch" => vec![target()],
        _ if operation.starts_with("s_cbranch") => vec![next, target()],
        _ => vec![next],
    }
}

fn text_section(elf: &[u8]) -> &[u8] {
    // SAFETY: ELF's headers are plain numbers, and each is read from as many bytes as it has.
    unsafe {
        let at = |offset: usize, bytes: usize| elf[offset..][..bytes].as_ptr();
        let file = at(0, size_of::<libc::Elf64_Ehdr>()).cast::<libc::Elf64_Ehdr>().read_unaligned();
        let bytes = size_of::<libc::Elf64_Shdr>();
        let section = |n| at(file.e_shoff as usize + n * bytes, bytes).cast::<libc::Elf64_Shdr>().read_unaligned();
        const EXECUTABLE: u64 = 4;
        let text = (0..file.e_shnum.into()).map(section).find(|section| section.sh_flags & EXECUTABLE != 0).unwrap();
        &elf[text.sh_offset as usize..][..text.sh_size as usize]
    }
}

struct Reader<'a> {
    text: &'a [u8],
    printed: String,
}

extern "C" fn read(from: usize, to: *mut u8, most: usize, reader: &mut Reader) -> usize {
    let bytes = &reader.text[from..reader.text.len().min(from + most)];
    // SAFETY: comgr has room for as many as it asks for.
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
    bytes.len()
}

extern "C" fn print(instruction: *const c_char, reader: &mut Reader) {
    // SAFETY: comgr gives a C string.
    reader.printed = unsafe { CStr::from_ptr(instruction) }.to_string_lossy().trim().into();
}

extern "C" fn annotate(_: u64, _: &mut Reader) {}

/// By its address, each instruction and the address of the next.
fn disassemble(text: &[u8], architecture: &str) -> BTreeMap<usize, (String, usize)> {
    type Create = extern "C" fn(*const c_char, *const (), *const (), *const (), &mut u64) -> c_int;
    type Step = extern "C" fn(u64, usize, &mut Reader, &mut usize) -> c_int;
    type Destroy = extern "C" fn(u64) -> c_int;
    Platform::compiler(Vendor::Amd).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let path = maps.lines().find(|line| line.contains("/libamd_comgr.so")).expect("hiprtc has loaded comgr");
    // SAFETY: the runtime keeps the library loaded, and these are the types in its header.
    let (create, step, destroy): (Create, Step, Destroy) = unsafe {
        let comgr = libloading::Library::new(&path[path.find('/').unwrap()..]).unwrap();
        (
            *comgr.get("amd_comgr_create_disassembly_info").unwrap(),
            *comgr.get("amd_comgr_disassemble_instruction").unwrap(),
            *comgr.get("amd_comgr_destroy_disassembly_info").unwrap(),
        )
    };
    let (isa, mut info) = (CString::new(format!("amdgcn-amd-amdhsa--{architecture}")).unwrap(), 0);
    assert_eq!(create(isa.as_ptr(), read as _, print as _, annotate as _, &mut info), 0);
    let (mut reader, mut listing) = (Reader { text, printed: String::new() }, BTreeMap::new());
    let (mut address, mut bytes) = (0, 0);
    while address < text.len() && step(info, address, &mut reader, &mut bytes) == 0 {
        listing.insert(address, (std::mem::take(&mut reader.printed), address + bytes));
        address += bytes;
    }
    destroy(info);
    assert!(listing.values().any(|(text, _)| text == "s_endpgm"), "the disassembler stopped at {address}");
    listing
}
