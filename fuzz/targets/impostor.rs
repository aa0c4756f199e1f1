//! One of two brokers is replaced by something that knows the secret, and talks nonsense.
//!
//! Brokers trust each other with their data, so the other has only to stay up and to answer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use corelog::config::BrokerConfig;
use corelog::controller::Command;
use corelog::ids::{BrokerId, ControllerEpoch, MetadataVersion, Offset, PartitionId, ShardId};
use corelog::metadata::{Change, ClusterImage, decode_changes, encode_changes};
use corelog::peer::{self, Channel, Copied, Credentials, Lead, Message, Progress, Purpose, Stance};
use corelog::record::{self, Codec};
use corelog::replication::Follower;
use corelog::runtime::Runtime;
use corelog::storage::{Origin, Outline};
use serde_json::json;

use super::batch::{self, NOW_MS};
use super::wire::{BACKGROUND_WORK, WORLD_SEED, Wire, config, machine, rehearse, small};
use super::{Parts, Target, peer_frames};
use crate::broker::{Broker, PORT};
use crate::client::{TopicKey, create_request};
use crate::machine::zookeeper::{ADDRESS, Ensemble};
use crate::machine::{Machine, World, simulate};

const THE_CONTROLLER: BrokerId = BrokerId(1);
const THE_OTHER: BrokerId = BrokerId(2);
const PAUSE: Duration = Duration::from_millis(20);
/// Where each partition ends when the impostor takes over.
const END: Offset = Offset(6);

pub static BROKER: Target = Target {
    name: "from_broker",
    seeds: LazyLock::new(|| seeds(THE_OTHER)),
    mutate_part: peer_frames::mutate,
    check: |parts| check(THE_OTHER, parts),
};

pub static CONTROLLER: Target = Target {
    name: "from_controller",
    seeds: LazyLock::new(|| seeds(THE_CONTROLLER)),
    mutate_part: peer_frames::mutate,
    check: |parts| check(THE_CONTROLLER, parts),
};

/// Two running brokers, each of which leads one partition of `topic` and follows the other.
struct Scene {
    victim: Rc<Broker>,
    replaced: Rc<Broker>,
    credentials: Credentials,
    topic: TopicKey,
    image: Rc<ClusterImage>,
}

async fn set_scene(world: &Rc<World>, replaced: BrokerId) -> Scene {
    static CONFIGS: LazyLock<[BrokerConfig; 2]> = LazyLock::new(|| {
        [1, 2].map(|id| {
            config(&[&format!("broker.id={id}"), &format!("zookeeper.connect={ADDRESS}")])
        })
    });
    let (zookeeper, mut brokers) = (Ensemble::new(world), Vec::new());
    for (host, config) in ["first", "second"].into_iter().zip(CONFIGS.clone()) {
        let broker = small(Broker::on(host, world, &zookeeper, config));
        broker.set_shards(1);
        broker.start().await.unwrap();
        brokers.push(broker);
    }
    let mut request = create_request("events", 2, &[("segment.bytes", 400)]);
    request.topics[0].replication_factor = 2;
    let topic = brokers[0].connect().await.create(&request).await.unwrap();
    let image = brokers[0].shards().unwrap()[0].image();
    for (index, state) in image.topic("events").unwrap().partitions.iter().enumerate() {
        let mut client = brokers[state.leader.0 as usize - 1].connect().await;
        for sequence in [0, 3] {
            client.produce(&topic, index, &batch::sample(Codec::None, sequence)).await.unwrap();
        }
    }
    let replaced = brokers.remove(replaced.0 as usize - 1);
    let shard = replaced.shards().unwrap()[0].clone();
    let (credentials, image) = (shard.credentials.get().unwrap().clone(), shard.image());
    assert_eq!(image.controller, THE_CONTROLLER);
    Scene { victim: brokers.remove(0), replaced, credentials, topic, image }
}

/// What the broker that is replaced might have said.
pub fn seeds(me: BrokerId) -> Vec<Parts> {
    let image = rehearse(async move |world| set_scene(&world, me).await.image);
    let mut talks = replication(&image, me);
    talks.extend(if me == THE_CONTROLLER { metadata(&image) } else { commands(&image, me) });
    talks.into_iter().map(|talk| talk.into_iter().map(peer_frames::encode).collect()).collect()
}

fn replication(image: &ClusterImage, me: BrokerId) -> Vec<Vec<Message>> {
    let topic = image.topic("events").unwrap();
    let subject = |is_mine| {
        let mut all = topic.partition_ids().zip(&topic.partitions);
        let (id, state) = all.find(|it| (it.1.leader == me) == is_mine).unwrap();
        (id, state.leader_epoch)
    };
    let ((partition, epoch), round) = (subject(true), 100);
    let lead = |start, end, gaps_below, is_inquiry| {
        let epochs = vec![(epoch, start)];
        let outline = Outline { start, end, epochs, gaps_below, ..Outline::default() };
        Message::Lead(vec![Lead { partition, epoch, round, outline, is_inquiry }])
    };
    let copy = |from: Offset, deleted_below| {
        let mut batch = batch::sample(Codec::None, from.0 as i32).to_vec();
        record::stamp(&mut batch, from, epoch);
        let origin = Origin { base: from, first_append_ms: NOW_MS, last_append_ms: NOW_MS };
        let (until, watermark, log_start, batches) =
            (from + 3, from, deleted_below, [batch.into()].into());
        Message::Copy(vec![Copied {
            partition,
            epoch,
            round,
            from,
            until,
            watermark,
            log_start,
            deleted_below,
            origin,
            batches,
        }])
    };
    let progress = |stance, flushed| {
        let ((partition, epoch), outline) = (subject(false), Outline::default());
        let lead = Lead { partition, epoch, round: 0, outline, is_inquiry: false };
        Message::Progress(vec![Progress { flushed, ..Follower::answer(&lead, stance) }])
    };
    let [zero, half, far] = [0, 3, 30].map(Offset);
    vec![
        vec![lead(zero, END, zero, false), copy(END, zero), copy(END + 3, half)],
        vec![lead(zero, END, far, false), copy(END, zero), copy(END + 3, END)],
        vec![lead(zero, half, zero, false), copy(half, zero)],
        vec![Message::Borrow { partition, offsets: half..END }],
        vec![lead(far, far, zero, false), copy(far, far)],
        vec![
            lead(zero, half, zero, true),
            progress(Stance::Ahead, zero),
            progress(Stance::Lost, zero),
        ],
        vec![progress(Stance::InStep, half), progress(Stance::InStep, END)],
    ]
}

fn commands(image: &ClusterImage, me: BrokerId) -> Vec<Vec<Message>> {
    let (broker, topic) = (image.broker(me).unwrap(), image.topic("events").unwrap());
    let (run, ids) = (broker.run(), Vec::<PartitionId>::from_iter(topic.partition_ids()));
    let proposals = ids.iter().zip(&topic.partitions).map(|(id, state)| {
        json!({"partition": id, "version": state.version, "join": [run], "leave": [1], "successor": 1})
    });
    let create = |name, placement| json!({"create_topic": {"name": name, "placement": placement, "overrides": {"segment.ms": "5"}}});
    let register =
        json!({"register": {"broker": broker, "damaged": [ids[0]], "cleaned": [topic.id]}});
    let spread = create("spread", json!({"spread": {"partitions": 2, "replication_factor": 2}}));
    let talks = [
        vec![register.clone(), spread],
        vec![
            create("assigned", json!({"assigned": [[1, 2], [2, 1]]})),
            json!("reserve_producer_ids"),
        ],
        vec![json!({"grow_topic": {"topic": "events", "count": 3, "assignment": [[2, 1]]}})],
        vec![json!({"change_in_sync": [run, Vec::from_iter(proposals)]})],
        vec![json!({"replicas_failed": [run, ids]}), json!({"elect_leaders": ["unclean", ids]})],
        vec![json!({"drain": run}), json!({"leave": run}), register],
        vec![json!({"delete_topic": {"id": topic.id}})],
    ];
    let request = |command| {
        let command: Command = serde_json::from_value(command).unwrap();
        let commands = serde_json::to_vec(&[command]).unwrap().into();
        Message::Request { id: 1, validate_only: false, commands }
    };
    let (epoch, version) = (ControllerEpoch(1), image.version);
    let rest = [
        Message::Subscribe { version },
        Message::Heartbeat { applied: version },
        Message::Poll { epoch },
    ];
    talks.into_iter().map(|it| it.into_iter().map(request).collect()).chain([rest.into()]).collect()
}

fn metadata(image: &ClusterImage) -> Vec<Vec<Message>> {
    let events = &image.topic("events").unwrap();
    let (topic, mut partitions) = (events.id, events.partitions.clone());
    for state in &mut partitions {
        (state.leader, state.version) = (THE_OTHER, state.version + 1);
        state.leader_epoch.0 += 1;
    }
    let updates = (0..).zip(partitions.clone()).collect();
    let talks = [
        (true, image.as_changes()),
        (false, vec![Change::UpdatePartitions { topic, partitions: updates }]),
        (false, vec![Change::AddPartitions { topic, partitions }]),
        (false, vec![Change::DeleteTopic(topic)]),
    ];
    let talk = |(is_snapshot, changes): (_, Vec<_>)| {
        let (version, changes) =
            (MetadataVersion(image.version.0 + 1), encode_changes(&changes).into());
        vec![Message::Metadata { version, is_snapshot, changes }]
    };
    talks.map(talk).into()
}

struct Impostor {
    machine: Machine,
    credentials: Credentials,
    channels: RefCell<Vec<(Route, Rc<Channel<Machine>>)>>,
    /// The latest that the victim has begun as a leader. Those in `Progress` count from it.
    round: Cell<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Dialled(Purpose),
    Answered(Purpose),
}

impl Impostor {
    fn keep(self: &Rc<Self>, route: Route, channel: Channel<Machine>) {
        let (me, channel) = (self.clone(), Rc::new(channel));
        self.channels.borrow_mut().push((route, channel.clone()));
        self.machine.spawn(async move {
            while let Ok(message) = channel.receive().await {
                if let Message::Lead(leads) = message {
                    me.round.set(leads[0].round);
                }
            }
            me.channels.borrow_mut().retain(|it| !Rc::ptr_eq(&it.1, &channel));
        });
    }

    async fn answer(self: Rc<Self>, mut wire: Wire) {
        let Some(hello) = wire.receive().await else { return };
        let answer =
            peer::answer(&self.machine, &self.credentials, wire.socket, wire.reader, hello);
        if let Ok((channel, purpose)) = answer.await {
            self.keep(Route::Answered(purpose), channel);
        }
    }

    async fn say(self: &Rc<Self>, victim: &Broker, mut message: Message) {
        let replication = Purpose::Replication(ShardId(0));
        let route = match &mut message {
            Message::Lead(_) | Message::Copy(_) => Route::Dialled(replication),
            Message::Progress(reports) => {
                reports
                    .iter_mut()
                    .for_each(|it| it.round = it.round.wrapping_add(self.round.get()));
                Route::Answered(replication)
            }
            Message::Metadata { .. } | Message::Response { .. } => {
                Route::Answered(Purpose::Control)
            }
            Message::Borrow { .. } => Route::Dialled(Purpose::Lending(ShardId(0))),
            Message::Poll { .. } | Message::Vote { .. } => Route::Dialled(Purpose::Poll),
            _ => Route::Dialled(Purpose::Control),
        };
        let find =
            || self.channels.borrow().iter().rfind(|it| it.0 == route).map(|it| it.1.clone());
        if let (None, Route::Dialled(purpose)) = (find(), route) {
            let to = victim.shards().unwrap()[0].broker_id();
            let dial =
                peer::dial(&self.machine, &self.credentials, to, &victim.host, PORT, purpose);
            self.keep(route, dial.await.expect("the victim takes a broker's call"));
        }
        find().inspect(|channel| channel.send(message));
    }
}

fn check(replaced: BrokerId, parts: Parts) {
    simulate(WORLD_SEED, async move |world| {
        let Scene { victim, replaced, credentials, topic, image } =
            set_scene(&world, replaced).await;
        replaced.kill();
        let (machine, (channels, round)) = (machine(&world, &replaced.host), Default::default());
        let impostor = Rc::new(Impostor { machine, credentials, channels, round });
        let listener = impostor.clone();
        world.network.listen(&replaced.host, PORT, move |socket| {
            let wire = Wire::new(&listener.machine.world, socket);
            listener.machine.spawn(listener.clone().answer(wire));
        });
        let subscribe = Message::Subscribe { version: image.version };
        impostor.say(&victim, subscribe).await;
        world.sleep(15 * PAUSE).await;

        for message in parts.into_iter().filter_map(peer_frames::decode) {
            if is_fair(&message, &victim) {
                impostor.say(&victim, message).await;
                world.sleep(PAUSE).await;
            }
        }
        let mut client = victim.connect().await;
        for index in 0..2 {
            let _ = client.fetch(&topic, index, 0, 1000).await;
            let (mut client, batch) = (victim.connect().await, batch::sample(Codec::None, 6));
            world.within(PAUSE, client.produce(&topic, index, &batch)).await;
        }
        world.kill(impostor.machine.process);
        impostor.channels.take();
        world.network.close_all(&replaced.host);
        world.sleep(2 * BACKGROUND_WORK).await;
        client.topics().await.expect("the victim answers");

        victim.kill();
        world.within(2 * BACKGROUND_WORK, victim.launch()).await;
    });
}

/// A broker is meant to end when a later run has its id. And many partitions only take long.
fn is_fair(message: &Message, victim: &Broker) -> bool {
    let run = victim.shards().unwrap()[0].run();
    let displaces = |it: &corelog::metadata::Broker| it.id == run.id && it.run() != run;
    match message {
        Message::Metadata { changes, .. } => !(decode_changes(changes).unwrap_or_default().iter())
            .any(|change| matches!(change, Change::SetBroker(broker) if displaces(broker))),
        Message::Request { commands, .. } => {
            use corelog::controller::{Growth, NewTopic, Placement::Spread};
            let commands: Vec<Command> = serde_json::from_slice(commands).unwrap_or_default();
            !commands.iter().any(|command| match command {
                Command::Register { broker, .. } => displaces(broker),
                Command::CreateTopic(NewTopic {
                    placement: Spread { partitions: Some(count), .. },
                    ..
                })
                | Command::GrowTopic(Growth { count, .. }) => {
                    super::requests::SLOW_COUNTS.contains(count)
                }
                _ => false,
            })
        }
        _ => true,
    }
}
