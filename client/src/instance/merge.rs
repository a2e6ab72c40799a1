//! One route from the answers of several name servers, which do not talk to each other.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::command::{BrokerData, QueueData, TopicRoute};

/// Keeps every broker that any server lists: one that has just restarted lists too few, and
/// dropping a live broker would move order keys. Where they disagree about a broker, addresses
/// that work win, then the majority, then the entry with more in it.
pub(super) fn merge(answers: Vec<TopicRoute>, is_dead: impl Fn(&BrokerData) -> bool) -> TopicRoute {
    let brokers = answers.iter().flat_map(|route| &route.broker_datas);
    let queues = answers.iter().flat_map(|route| &route.queue_datas);
    let mut merged = TopicRoute {
        broker_datas: elect(
            brokers,
            |data| &data.broker_name,
            |data, votes| (!is_dead(data), votes, data.broker_addrs.len()),
        ),
        queue_datas: elect(
            queues,
            |data| &data.broker_name,
            |data: &QueueData, votes| (votes, data.read_queue_nums, data.write_queue_nums),
        ),
        ..TopicRoute::default()
    };
    for answer in answers {
        merged.order_topic_conf = merged.order_topic_conf.or(answer.order_topic_conf);
        for (name, mapping) in answer.topic_queue_mapping_by_broker.unwrap_or_default() {
            let mappings = merged.topic_queue_mapping_by_broker.get_or_insert_default();
            if mappings.get(&name).is_none_or(|known| known.epoch < mapping.epoch) {
                mappings.insert(name, mapping);
            }
        }
    }
    merged
}

/// The part of a route that is in one cluster, if any is.
pub(super) fn within_cluster(mut route: TopicRoute, cluster: &str) -> Option<TopicRoute> {
    let others = Vec::from_iter(route.broker_datas.extract_if(.., |data| data.cluster != cluster));
    let is_own = |broker: &str| others.iter().all(|other| other.broker_name != broker);
    route.queue_datas.retain(|data| is_own(&data.broker_name));
    if let Some(list) = &mut route.order_topic_conf {
        let entries = list.split(';').filter(|entry| entry.split(':').next().is_some_and(is_own));
        *list = Vec::from_iter(entries).join(";");
    }
    (!route.broker_datas.is_empty()).then_some(route)
}

/// The best entry for each name, sorted by name.
fn elect<'a, T: Clone + PartialEq + 'a, Rank: Ord>(
    entries: impl Iterator<Item = &'a T>,
    name: impl Fn(&T) -> &String,
    rank: impl Fn(&T, usize) -> Rank,
) -> Vec<T> {
    let mut by_name = BTreeMap::<&String, Vec<&T>>::new();
    entries.for_each(|entry| by_name.entry(name(entry)).or_default().push(entry));
    let winners = by_name.values().filter_map(|rivals| {
        rivals.iter().max_by_key(|entry| rank(entry, rivals.iter().filter(|rival| rival == entry).count()))
    });
    winners.map(|winner| (*winner).clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(brokers: &[(&str, &str, i32)]) -> TopicRoute {
        let mut route = TopicRoute::default();
        for &(name, address, queues) in brokers {
            let (broker_name, broker_addrs) = (name.to_owned(), [(0, address.to_owned())].into());
            route.queue_datas.push(QueueData {
                broker_name: broker_name.clone(),
                read_queue_nums: queues,
                ..Default::default()
            });
            route.broker_datas.push(BrokerData { broker_name, broker_addrs, ..Default::default() });
        }
        route
    }

    #[test]
    fn a_restarted_server_takes_no_broker_away() {
        let merged =
            merge(vec![route(&[("b", "b:1", 4)]), route(&[("b", "b:1", 4), ("a", "a:1", 4)])], |_| false);
        assert_eq!(merged, route(&[("a", "a:1", 4), ("b", "b:1", 4)]));
    }

    #[test]
    fn a_stale_server_is_outvoted_or_loses_to_an_address_that_works() {
        let (old, new) = (route(&[("a", "old:1", 8)]), route(&[("a", "new:1", 4)]));
        assert_eq!(merge(vec![new.clone(), new.clone(), old.clone()], |_| false), new);
        let merged = merge(vec![new.clone(), old], |data| data.broker_addrs[&0] == "old:1");
        assert_eq!(merged.broker_datas, new.broker_datas);
    }
}
