//! A pool over host memory that someone else has allocated and laid out.

use longshore_runtime::{Error, Result};

use super::{HostPool, check_layers, routes};
use crate::route::device_of;
use crate::transfer::Unasked;
use crate::{Rows, plan};

impl HostPool {
    /// A pool for the cache `layers` whose slots are `host_layers`, which has the same shape. No byte
    /// between their rows is ever written.
    ///
    /// The copy engine can carry a save only of host rows that have no pages or segments, and carries
    /// rows that lie side by side in one copy only if they are rows of the same [`Rows::buffer`].
    #[doc(hidden)]
    pub fn over(
        layers: &[impl AsRef<[Rows]>],
        host_layers: Vec<Vec<Rows>>,
        page_slots: usize,
        block_quota: Option<u32>,
    ) -> Result<Self> {
        let device = device_of(layers.iter().flat_map(AsRef::as_ref));
        let quota = plan::block_quota(block_quota, device.properties())?;
        check_layers(device, layers)?;
        if !layers.iter().map(|layer| layer.as_ref().len()).eq(host_layers.iter().map(Vec::len)) {
            return Err(Error::invalid("host_layers", "it does not have one set of rows for each buffer of layers"));
        }
        let [save, load] = routes(device, layers, &host_layers, page_slots, false)?;
        Ok(Self { device, host_layers, quota, save, load, unasked: Unasked::default() })
    }
}
