//! Memory for large bodies, straight from the kernel.
//!
//! malloc keeps what large bodies leave behind, and under load that comes to twice their budget. A mapping costs only
//! the pages that are written, and is gone when it is dropped.

use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

pub(super) struct Pages {
    map: MmapMut,
    length: usize,
    /// The most that has ever been written here.
    pub resident: usize,
}

impl Pages {
    /// `None` if there is no room.
    pub fn extend(&mut self, bytes: &[u8]) -> Option<()> {
        self.map.get_mut(self.length..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
        self.length += bytes.len();
        self.resident = self.resident.max(self.length);
        Some(())
    }

    pub fn bytes(&self) -> &[u8] {
        self.map.get(..self.length).unwrap_or_default()
    }
}

/// Pages that have been used, and so cost no page faults to use again.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Pages>>);

impl Spares {
    /// Empty pages with room for `capacity` bytes. `None` if the kernel has none.
    pub fn take(&self, capacity: usize) -> Option<Pages> {
        let size = capacity.checked_next_power_of_two()?;
        let mut spares = self.lock();
        if let Some(index) = spares.iter().rposition(|pages| pages.map.len() == size) {
            return Some(Pages { length: 0, ..spares.swap_remove(index) });
        }
        drop(spares);
        Some(Pages { map: MmapMut::map_anon(size).ok()?, length: 0, resident: 0 })
    }

    /// Keeps the pages if all spares together then fit in `room`.
    pub fn keep(&self, pages: Pages, room: usize) {
        let mut spares = self.lock();
        if spares.iter().chain([&pages]).map(|pages| pages.resident).sum::<usize>() <= room {
            spares.push(pages);
        }
    }

    pub fn clear(&self) {
        let spares = std::mem::take(&mut *self.lock());
        drop(spares);
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Pages>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_come_back_empty_and_only_if_there_was_room() {
        let spares = Spares::default();
        for (room, resident) in [(5, 0), (6, 6)] {
            let mut pages = spares.take(100_000).unwrap();
            pages.extend(b"secret").unwrap();
            spares.keep(pages, room);
            let again = spares.take(120_000).unwrap();
            assert_eq!((again.bytes(), again.resident), (&b""[..], resident));
        }
    }
}
