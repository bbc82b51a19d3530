//! Running out of memory is an error like any other, and the GPU goes on working.

use longshore::{Device, Error, Result, Stream};

pub(crate) fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let buffer = match gpu.allocate(1 << 50) {
        Err(Error::OutOfMemory(why)) => {
            println!("{why}; taking less");
            gpu.allocate(4)?
        }
        other => other?,
    };
    let stream = Stream::new(gpu)?;
    stream.fill(&buffer, 1)?;
    assert_eq!(stream.read::<u8>(&buffer)?, [1; 4]);
    Ok(())
}
