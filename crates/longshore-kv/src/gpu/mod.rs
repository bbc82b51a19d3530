//! Transfers that a GPU carries out.

mod kernel;
mod launch;
mod planes;
mod send;
mod staging;
mod table;

use std::sync::OnceLock;

use longshore_runtime::{Buffer, Device, MemoryKind, Result, Stream};

use crate::plan::{self, Direction};
use crate::route::Leg;
use planes::Planes;
use table::Table;

/// A route in the form that a GPU needs.
pub(crate) struct GpuRoute {
    pub device: Device,
    direction: Direction,
    table: Table,
    /// The table's copy on the GPU, for a route that is used again and again.
    resident: OnceLock<Buffer>,
    /// Where the copy engine can serve.
    planes: Option<Planes>,
    /// Queued work holds the route, and the route holds these.
    _buffers: Vec<Buffer>,
}

impl GpuRoute {
    pub fn new(device: Device, legs: &[Leg], owns_padding: bool) -> Result<Self> {
        let all_pinned = |side: usize| legs.iter().all(|leg| leg.buffers[side].kind() == MemoryKind::Pinned);
        let direction = match (all_pinned(0), all_pinned(1)) {
            (true, false) => Direction::Outward,
            (false, true) => Direction::Inward,
            _ => Direction::Other,
        };
        let planes = if direction == Direction::Outward { Planes::find(legs, owns_padding) } else { None };
        let table = Table::new(device, legs, direction, planes.as_ref())?;
        let buffers = legs.iter().flat_map(|leg| leg.buffers.clone()).collect();
        Ok(Self { device, direction, table, resident: OnceLock::new(), planes, _buffers: buffers })
    }

    /// Loads the kernels and takes the memory now, since doing either can stall a busy GPU.
    pub fn prepare(&self, typical_run: usize) -> Result<()> {
        let resident = self.device.allocate(self.table.bytes().len())?;
        Stream::new(self.device)?.write(&resident, self.table.bytes())?;
        self.resident.get_or_init(|| resident);
        for class in self.table.classes() {
            kernel::load(self.device, class.variant(false))?;
            if self.planes.is_some() {
                kernel::load(self.device, class.variant(true))?;
            }
        }
        let run = typical_run as u64;
        let many = |planes: &Planes| {
            (planes.slot_bytes.saturating_mul(run).saturating_mul(1024), planes.copies(1024, 1024 * run))
        };
        if self.planes.as_ref().map(many).is_some_and(|(bytes, copies)| plan::prefers_copy_engine(bytes, copies)) {
            staging::prepare(self.device)?;
        }
        Ok(())
    }
}
