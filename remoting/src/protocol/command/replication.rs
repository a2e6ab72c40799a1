//! How far a broker's replicas are, as its master and its controller see it. All from 5.0.

use std::collections::BTreeMap;

use super::Json;
use super::wire::JsonBody;

wire! {
    /// A DLedger broker fails on this.
    struct GetHaStatus = 907 => Json<HaStatus>; {}

    /// To any controller.
    struct GetControllerLeader = 1005 => ControllerLeader; {}

    struct ControllerLeader {
        address: String = "controllerLeaderAddress",
    }

    /// To the controllers' leader.
    struct GetSyncState = 1006 => Json<SyncStates>; {
        brokers: Vec<String> = JsonBody,
    }
}

body! {
    struct HaStatus {
        master: bool,
        in_sync_slave_nums: i32,
    }

    struct SyncStates {
        replicas_info_table: BTreeMap<String, SyncState>,
    }

    struct SyncState {
        in_sync_replicas: Vec<ControlledReplica>,
        not_in_sync_replicas: Vec<ControlledReplica>,
    }

    struct ControlledReplica {
        broker_id: i64,
        broker_address: String,
    }
}
