//! What a pool with a reserve does before each save.

use std::sync::Arc;

use longshore_runtime::Result;

use super::ReadyRoute;
use super::host::Kept;
use crate::codec::{Reserve, ReserveCell};
use crate::describe::Code;
use crate::dispatch::{self, Call};
use crate::plan::Policy;
use crate::route::{Pair, Route};
use crate::transfer::{Transfer, Watchlist};

pub(super) struct Gate {
    reserve: ReserveCell,
    /// The most that a slot can take of it, in each part of the cache.
    most_bytes: Vec<u64>,
    /// A save along it writes nothing, and tallies what the real one will take.
    gauge: ReadyRoute,
}

impl Gate {
    /// `saves` has a pair for each of `spans`.
    pub fn new(
        reserve: ReserveCell,
        spans: &[Kept],
        saves: &[Pair<'_>],
        route: &Route,
        policy: Policy,
    ) -> Result<Self> {
        let (mut most_bytes, mut pairs) = (vec![0; route.geometry.layer_bytes.len()], Vec::new());
        for (Kept { part, in_cache, coders, .. }, pair) in spans.iter().zip(saves) {
            if let (Code::Exact(cell), Some(gauge)) = (coders.saver.code(), &coders.gauge) {
                most_bytes[*part] += cell.most_reserve_bytes(in_cache.row_bytes()) as u64;
                pairs.push(Pair { names: pair.names.clone(), coder: gauge.clone(), ..*pair });
            }
        }
        let gauge = Route::new(route.device, most_bytes.len(), &pairs, route.list_names, false)?;
        // A row that the save will skip must be skipped here too.
        let gauge = Route { slots: route.slots, ..gauge };
        let [policy] = dispatch::prepare([&gauge], policy.off_the_link())?;
        Ok(Self { reserve, most_bytes, gauge: ReadyRoute { route: Arc::new(gauge), policy } })
    }

    pub fn reserve(&self) -> &Reserve {
        self.reserve.opened()
    }

    /// Has `start` make the `call`, once the reserve has room for it.
    pub fn admit(
        &self,
        call: &Call<'_>,
        watchlist: &Watchlist,
        start: impl FnOnce() -> Result<Transfer>,
    ) -> Result<Transfer> {
        let count = dispatch::check(&self.gauge.route, call)? as u64;
        let most = call.layers.iter().flat_map(|layers| &self.most_bytes[layers.clone()]).sum::<u64>();
        let mut admission = self.reserve().admit(most.saturating_mul(count), || {
            let call = Call { policy: self.gauge.policy, ..call.clone() };
            dispatch::start(&self.gauge.route, &call, &Watchlist::default())?.unheeded().tally().wait()
        })?;
        let (started, ration) = (start(), admission.ration());
        admission.spend(started.as_ref().map(Transfer::tally));
        let finished = admission.finish();
        let transfer = started?.rationed(ration, watchlist);
        if call.stream.device().is_cpu() {
            transfer.synchronize()?;
        }
        finished.map(|()| transfer)
    }
}
