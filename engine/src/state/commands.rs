//! What the operator's commands change, as far as the state alone decides it.

use std::sync::Arc;

use super::records::REMOVED_SUFFIX;
use super::{Change, Event, MirrorName, MirrorRecord, Seed, State, Subscription, TopicRecord};
use crate::config::{
    MirrorConfig, Pattern, Properties, THROTTLED_RATE, THROTTLED_REPLICAS, ThrottledReplicas,
    parse_rate,
};
use crate::id::is_legal_name;
use crate::protocol::admin::{AlterMirror, Refusal};
use crate::security::is_secret;

/// The mirror that a node is started with.
pub const DEFAULT_MIRROR: &str = "default";

/// Returns early with a [`Refusal`] that has this text.
macro_rules! refuse {
    ($($text:tt)*) => {
        return Err($crate::protocol::admin::Refusal(format!($($text)*)))
    };
}
pub(crate) use refuse;

/// The first few of `items`, for a message.
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let all: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match all.split_at_checked(5) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => all.join(", "),
    }
}

/// The value that `call` gives to `key`, which must be the only one that it names.
fn sole_value<'a>(
    call: &'a AlterMirror,
    key: &str,
    scope: &str,
) -> Result<Option<&'a str>, Refusal> {
    let named: Vec<_> = call
        .set
        .iter()
        .map(|(key, value)| (key, Some(value)))
        .chain(call.delete.iter().map(|key| (key.as_str(), None)))
        .collect();
    match named[..] {
        [(only, value)] if only == key => Ok(value),
        _ => refuse!("the only key {scope} that `alter` changes is {key}"),
    }
}

impl State {
    pub fn mirror(&self, name: &str) -> Result<(&Arc<str>, &MirrorRecord), Refusal> {
        match self.mirrors.get_key_value(name) {
            Some(found) => Ok(found),
            None if self.mirrors.is_empty() => {
                refuse!("there is no mirror {name:?}, nor any other")
            }
            None => refuse!(
                "there is no mirror {name:?}; the mirrors are {}",
                some_of(self.mirrors.keys())
            ),
        }
    }

    /// The topics of a mirror that match `pattern`, or all of them.
    pub fn select(
        &self,
        mirror: &str,
        pattern: Option<&Pattern>,
    ) -> Result<Vec<Arc<str>>, Refusal> {
        self.mirror(mirror)?;
        let names = self.topics_of(mirror).map(|(name, _)| name);
        let topics: Vec<_> = names
            .filter(|name| pattern.is_none_or(|pattern| pattern.matches(name)))
            .cloned()
            .collect();
        match pattern {
            Some(pattern) if topics.is_empty() => {
                refuse!("the pattern {pattern} matches no topic of the mirror {mirror}")
            }
            _ => Ok(topics),
        }
    }

    /// Creates the default mirror if it never existed. Otherwise it takes over only what differs from
    /// the last start, so that a corrected address counts and a plain restart undoes nothing.
    pub fn plan_seed(&self, seed: Seed) -> Result<Vec<Change>, Refusal> {
        let (last, known) = (self.seed.as_ref(), self.mirrors.get(DEFAULT_MIRROR));
        let seed = Seed { topics: seed.topics.or_else(|| last?.topics.clone()), ..seed };
        if last == Some(&seed) {
            return Ok(Vec::new());
        }
        let mut mirror = known.cloned().unwrap_or_default();
        if known.is_none() || last.is_none_or(|last| last.config != seed.config) {
            self.configure(DEFAULT_MIRROR, &mut mirror, &seed.config)?;
        }
        if known.is_none()
            || (seed.topics.is_some() && last.is_none_or(|last| last.topics != seed.topics))
        {
            let subscription = |topics| Subscription { topics, exclude: None };
            let before =
                last.map(|last| subscription(last.topics.clone().unwrap_or_else(Pattern::all)));
            mirror.subscriptions.retain(|known| Some(known) != before.as_ref());
            mirror
                .subscriptions
                .push(subscription(seed.topics.clone().unwrap_or_else(Pattern::all)));
        }
        Ok(vec![Change::Mirror(DEFAULT_MIRROR.into(), Some(mirror)), Change::Seed(Some(seed))])
    }

    fn configure(
        &self,
        name: &str,
        mirror: &mut MirrorRecord,
        properties: &Properties,
    ) -> Result<MirrorConfig, Refusal> {
        let config = MirrorConfig::new(properties).map_err(|error| Refusal(error.to_string()))?;
        // A mirror that has copied nothing is not tied to a cluster yet.
        let tied =
            mirror.source_cluster_id.take().filter(|_| self.topics_of(name).next().is_some());
        if let Some((tied, pinned)) = tied
            .as_ref()
            .zip(config.source_cluster_id.as_ref())
            .filter(|(tied, pinned)| tied != pinned)
        {
            refuse!(
                "source.cluster.id: the mirror {name} holds a copy of cluster {tied:?}, not of {pinned:?}"
            );
        }
        mirror.source_cluster_id = tied.or_else(|| config.source_cluster_id.clone());
        mirror.config = config.properties.clone();
        Ok(config)
    }

    /// The record of a new mirror, and its settings.
    pub fn plan_create(
        &self,
        name: &str,
        properties: &Properties,
    ) -> Result<(MirrorRecord, MirrorConfig), Refusal> {
        if !is_legal_name(name) || name.ends_with(REMOVED_SUFFIX) {
            refuse!(
                "{name:?} is not a valid mirror name: use 1 to 249 of A-Z a-z 0-9 . _ - and do not end with {REMOVED_SUFFIX}"
            );
        } else if self.mirrors.contains_key(name) {
            refuse!("the mirror {name} exists already; `alter` changes it");
        }
        let mut mirror = MirrorRecord::default();
        self.configure(name, &mut mirror, properties).map(|config| (mirror, config))
    }

    pub fn plan_alter(&self, call: &AlterMirror) -> Result<Vec<Change>, Refusal> {
        let Some(name) = &call.mirror else {
            let rate =
                sole_value(call, THROTTLED_RATE, "without --mirror")?.map(parse_rate).transpose();
            return Ok(vec![Change::ThrottledRate(
                rate.map_err(|problem| Refusal(format!("{THROTTLED_RATE}: {problem}")))?,
            )]);
        };
        let names = |key| {
            call.set
                .iter()
                .map(|(key, _)| key)
                .chain(call.delete.iter().map(String::as_str))
                .any(|named| named == key)
        };
        if names(THROTTLED_RATE) {
            refuse!("{THROTTLED_RATE} is shared by all mirrors of a node; leave --mirror out");
        } else if call.topics.is_none() && !names(THROTTLED_REPLICAS) {
            return self.plan_settings(name, &call.set, &call.delete);
        }
        let throttled: ThrottledReplicas = sole_value(call, THROTTLED_REPLICAS, "of topics")?
            .unwrap_or("*")
            .parse()
            .map_err(|problem| Refusal(format!("{THROTTLED_REPLICAS}: {problem}")))?;
        let topics = self.select(name, call.topics.as_ref())?.into_iter();
        let changed = |topic: Arc<str>| {
            Change::Topic(
                Arc::clone(&topic),
                Some(TopicRecord { throttled: throttled.clone(), ..self.topics[&topic].clone() }),
            )
        };
        Ok(topics.map(changed).collect())
    }

    fn plan_settings(
        &self,
        name: &str,
        set: &Properties,
        delete: &[String],
    ) -> Result<Vec<Change>, Refusal> {
        let (name, mirror) = self.mirror(name)?;
        // An empty value shows whether a key is known, but is not always the same as none.
        let blanks = delete.iter().map(|key| (key.as_str(), ""));
        let named = mirror.config.iter().chain(blanks).chain(set.iter()).collect();
        let mut named = MirrorConfig::new(&named).map_err(|error| Refusal(error.to_string()))?;
        if let Some(warning) = named.warnings.pop() {
            return Err(Refusal(warning));
        }
        let kept =
            mirror.config.iter().filter(|(key, _)| !delete.iter().any(|gone| gone.trim() == *key));
        // Otherwise the caller could have a password that it does not know sent to a server of its own.
        let moved = set.iter().find(|&(key, value)| {
            (key == "bootstrap.servers" || key.ends_with(".url"))
                && mirror.config.get(key) != Some(value)
        });
        let kept: Vec<_> = kept.filter(|(key, _)| set.get(key).is_none()).collect();
        let login = kept.iter().find(|(key, value)| {
            key.starts_with("sasl.") && !key.ends_with(".url") && is_secret(key, value)
        });
        if let Some(((address, _), (secret, _))) = moved.zip(login) {
            refuse!(
                "a stored login is not sent to a new address; set {secret} again along with {address}"
            );
        }
        let (properties, mut mirror) =
            (kept.into_iter().chain(set.iter()).collect(), mirror.clone());
        self.configure(name, &mut mirror, &properties)?;
        Ok(vec![Change::Mirror(Arc::clone(name), Some(mirror))])
    }

    pub fn plan_delete(&self, name: &str) -> Result<Vec<Change>, Refusal> {
        let (name, _) = self.mirror(name)?;
        let busy: Vec<_> = self
            .topics_of(name)
            .map(|(topic, _)| topic)
            .filter(|topic| !self.is_own(topic))
            .collect();
        if !busy.is_empty() {
            refuse!(
                "the mirror {name} has topics that are not STOPPED ({}); `failover` or `promote` them first",
                some_of(busy)
            );
        }
        let topics = self.topics_of(name).flat_map(|(topic, _)| self.forget_topic(topic));
        Ok(topics.chain([Change::Mirror(Arc::clone(name), None)]).collect())
    }

    /// Pauses or resumes `topics`. With `whole`, also those that the mirror finds later.
    pub fn plan_pause(
        &self,
        name: &str,
        topics: &[Arc<str>],
        whole: bool,
        paused: bool,
    ) -> Result<Vec<Change>, Refusal> {
        let (name, mirror) = self.mirror(name)?;
        let event = if paused { Event::Pause } else { Event::Resume };
        let partitions = topics
            .iter()
            .flat_map(|topic| self.entries_of(topic))
            .filter_map(|entry| entry.after(event.clone()));
        let mirror =
            (whole && mirror.paused != paused).then(|| MirrorRecord { paused, ..mirror.clone() });
        Ok(partitions
            .chain(mirror.map(|mirror| Change::Mirror(Arc::clone(name), Some(mirror))))
            .collect())
    }

    /// Asks for `topics` to be failed over, and notes that in `mirror`.
    pub fn plan_stop(&self, mirror: &mut MirrorRecord, topics: &[Arc<str>]) -> Vec<Change> {
        let mut changes = Vec::new();
        for (name, topic) in topics
            .iter()
            .filter_map(|name| self.topics.get_key_value(name))
            .filter(|(_, topic)| !topic.mirror.removed)
        {
            let wish = MirrorName { removed: true, ..topic.mirror.clone() };
            changes.push(Change::Topic(
                Arc::clone(name),
                Some(TopicRecord { mirror: wish, ..topic.clone() }),
            ));
            changes.extend(self.entries_of(name).filter_map(|entry| entry.after(Event::Stop)));
            mirror.detached.insert(Arc::clone(name));
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(state: &mut State, address: &str, topics: Option<&str>) -> usize {
        let config = [("bootstrap.servers", address)].into_iter().collect();
        let changes = state
            .plan_seed(Seed { config, topics: topics.map(|topics| topics.parse().unwrap()) })
            .unwrap();
        changes.into_iter().map(|change| state.apply(change)).count()
    }

    #[test]
    fn a_restart_changes_only_what_its_flags_have_changed() {
        let mut state = State::default();
        start(&mut state, "wrong:1", Some("a"));
        start(&mut state, "right:1", None);
        let mirror = &state.mirrors[DEFAULT_MIRROR];
        assert_eq!(
            (mirror.config.get("bootstrap.servers"), mirror.wants("a"), mirror.wants("b")),
            (Some("right:1"), true, false)
        );

        state
            .plan_delete(DEFAULT_MIRROR)
            .unwrap()
            .into_iter()
            .for_each(|change| state.apply(change));
        assert_eq!(start(&mut state, "right:1", Some("a")), 0);
    }

    #[test]
    fn a_name_that_could_be_taken_for_a_failover_is_refused() {
        let config = [("bootstrap.servers", "a:1")].into_iter().collect();
        for name in ["", "..", "a/b", "dr.removed", &"x".repeat(250)] {
            assert!(
                State::default()
                    .plan_create(name, &config)
                    .unwrap_err()
                    .0
                    .contains("not a valid mirror name")
            );
        }
    }
}
