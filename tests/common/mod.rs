//! What more than one test program needs.

use corelog::ids::{BrokerId, Incarnation};
use corelog::metadata::{Broker, Endpoint, Standing};

pub fn broker(id: i32) -> Broker {
    Broker {
        id: BrokerId(id),
        incarnation: Incarnation(1),
        rack: None,
        endpoints: Vec::new(),
        peer_endpoint: Endpoint::default(),
        shards: 1,
        directories: Vec::new(),
        standing: Standing::Live,
    }
}
