//! Who the controller is, and how a broker becomes it.

use std::io;

use futures_util::future::try_join;

use super::{CONTROLLER, Mandate, PULSE, Registry, json};
use crate::ids::ControllerEpoch;
use crate::metadata::Broker;

#[derive(Clone, Debug, PartialEq)]
pub struct Reign {
    pub epoch: ControllerEpoch,
    /// `None` until the first claim.
    pub holder: Option<Broker>,
    /// Changes with each [`Mandate::pulse`].
    pub pulse: i32,
}

impl Registry {
    /// Takes one round trip, and may be a little stale.
    pub async fn reign(&self) -> io::Result<Reign> {
        let (controller, pulse) = try_join(self.require(CONTROLLER), self.require(PULSE)).await?;
        let holder = self.parse(CONTROLLER, &controller.data)?;
        Ok(Reign { epoch: ControllerEpoch(controller.version), holder, pulse: pulse.version })
    }

    /// Begins the epoch that follows `after`, and so ends every earlier mandate, the caller's own
    /// too. `None` if another claim came first. After an error this one may yet take effect.
    pub async fn claim(&self, after: ControllerEpoch, me: &Broker) -> io::Result<Option<Mandate>> {
        let epoch = ControllerEpoch(after.0 + 1);
        let outcome = self.write(vec![self.set(CONTROLLER, json(me), Some(after.0))]).await;
        if !matches!(outcome, Ok(Ok(()))) {
            // This claim, or an earlier try, may have landed unseen.
            self.zookeeper.sync().await?;
            let reign = self.reign().await?;
            if reign.epoch != epoch || reign.holder.is_none_or(|holder| holder.run() != me.run()) {
                return if reign.epoch > after { Ok(None) } else { outcome.map(|_| None) };
            }
        }
        let is_first = self.mandated.replace(epoch.max(self.mandated.get())) < epoch;
        Ok(is_first.then(|| Mandate::new(self.clone(), epoch)))
    }
}
