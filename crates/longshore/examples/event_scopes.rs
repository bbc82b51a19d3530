//! A cheap event between two streams, and a release to the system before the host looks.

use longshore::{Coherence, Device, EventOptions, Result, Scope, Stream};

pub(crate) fn main() -> Result<()> {
    let gpu: Device = "gpu".parse()?;
    let (producer, consumer) = (Stream::new(gpu)?, Stream::new(gpu)?);
    let (on_gpu, on_host) = (gpu.allocate(64)?, gpu.allocate_pinned_with(64, Coherence::NonCoherent)?);

    // Within one GPU, the default scope is enough.
    producer.fill(&on_gpu, 7)?;
    consumer.wait(&producer.record()?)?;
    consumer.copy(&on_host, &on_gpu)?;

    // `Stream::read` would see to this by itself; a raw pointer cannot.
    consumer.record_with(EventOptions::default().scope(Scope::System))?.synchronize()?;
    // SAFETY: the byte is in the buffer, and its writer has ended and has released it to the system.
    let first = unsafe { on_host.host_pointer().expect("pinned memory").read() };
    println!("the host sees {first}");
    assert_eq!(first, 7);
    Ok(())
}
