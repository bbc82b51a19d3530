//! Two ranks with one copy of some host memory. Each would usually be a process with its own GPU.

use longshore::{Device, Result, Stream};

pub(crate) fn main() -> Result<()> {
    // A launcher would give all of a job's ranks the same name.
    let name = format!("example {}", std::process::id());
    let (writer, reader) = (Device::default(), Device::cpu());

    let written = writer.open_shared(&name, 8, "two u32")?;
    Stream::new(writer)?.write(&written, &[4u32, 2])?;

    let opened = reader.open_shared(&name, 8, "two u32")?;
    assert_eq!(Stream::new(reader)?.read::<u32>(&opened)?, [4, 2]);
    println!("{}", reader.open_shared(&name, 8, "one u64").expect_err("another layout"));
    Ok(())
}
