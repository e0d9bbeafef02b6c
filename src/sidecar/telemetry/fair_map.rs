//! A bounded map in which one busy namespace cannot push the others out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use lru::LruCache;

pub(super) struct FairMap<K, V> {
    /// None is empty. Each value has the number of its insertion.
    namespaces: HashMap<String, LruCache<K, (u64, V)>>,
    capacity: usize,
    len: usize,
    insertions: u64,
}

impl<K: Hash + Eq, V> FairMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { namespaces: HashMap::new(), capacity, len: 0, insertions: 0 }
    }

    /// If there is no room, drops the oldest entry of the namespace that has most, and says so.
    pub fn insert(&mut self, namespace: &str, key: K, value: V) -> bool {
        self.insertions += 1;
        let entries = self.namespaces.entry(namespace.to_owned()).or_insert_with(LruCache::unbounded);
        self.len += usize::from(entries.put(key, (self.insertions, value)).is_none());
        if self.len <= self.capacity {
            return false;
        }
        let oldest = |entries: &LruCache<K, (u64, V)>| entries.peek_lru().map(|(_, (number, _))| *number);
        let largest = self.namespaces.iter().max_by_key(|(_, entries)| (entries.len(), Reverse(oldest(entries))));
        let largest = largest.map(|(namespace, _)| namespace.clone()).unwrap_or_default();
        self.take(&largest, |entries| entries.pop_lru().map(|(_, entry)| entry)).is_some()
    }

    pub fn remove(&mut self, namespace: &str, key: &K) -> Option<V> {
        self.take(namespace, |entries| entries.pop(key))
    }

    fn take(&mut self, namespace: &str, pop: impl FnOnce(&mut LruCache<K, (u64, V)>) -> Option<(u64, V)>) -> Option<V> {
        let entries = self.namespaces.get_mut(namespace)?;
        let (_, value) = pop(entries)?;
        self.len -= 1;
        if entries.is_empty() {
            self.namespaces.remove(namespace);
        }
        Some(value)
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.namespaces.values().flatten().map(|(key, (_, value))| (key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.namespaces.values_mut().flatten().map(|(key, (_, value))| (key, value))
    }
}
