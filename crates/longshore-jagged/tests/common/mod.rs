//! Batches as plain vectors, and an oracle for them.

#![allow(dead_code)] // Each test file uses a part.

use std::collections::BTreeMap;

use longshore_jagged::{Array, Element, Options, Tables, Unique, unique_indices};
use longshore_runtime::{Result, Stream};

pub const TYPES: [Element; 2] = [Element::I32, Element::I64];

pub fn streams() -> impl Iterator<Item = Stream> {
    longshore_testing::devices().into_iter().map(|device| Stream::new(device).unwrap())
}

pub fn array(stream: &Stream, values: &[i64], element: Element) -> Array {
    if element == Element::I64 {
        return Array::from_slice(stream, values).unwrap();
    }
    Array::from_slice(stream, &values.iter().map(|&value| i32::try_from(value).unwrap()).collect::<Vec<_>>()).unwrap()
}

pub fn overwrite(stream: &Stream, array: &Array, values: &[i64]) {
    // SAFETY: the tests give such an array to operators on this stream alone.
    stream.write(unsafe { array.buffer() }, values).unwrap();
}

pub fn values(stream: &Stream, array: &Array) -> Vec<i64> {
    if array.element() == Element::I64 {
        return array.to_vec(stream).unwrap();
    }
    array.to_vec::<i32>(stream).unwrap().into_iter().map(i64::from).collect()
}

pub fn starts(sizes: impl IntoIterator<Item = i64>) -> Vec<i64> {
    sizes.into_iter().fold(vec![0], |mut starts, size| {
        starts.push(starts[starts.len() - 1] + size);
        starts
    })
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub bases: Vec<i64>,
    pub groups: Vec<i64>,
    pub offsets: Vec<i64>,
    pub ids: Vec<i64>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub lengths: Vec<i64>,
    pub offsets: Vec<i64>,
    pub unique: Vec<i64>,
    pub reverse: Vec<i64>,
    pub counts: Vec<i64>,
    pub features: Vec<i64>,
}

impl Found {
    pub fn read(stream: &Stream, found: &Unique) -> Self {
        let optional = |array: &Option<Array>| array.as_ref().map_or(Vec::new(), |array| values(stream, array));
        Self {
            lengths: values(stream, &found.lengths),
            offsets: values(stream, &found.offsets),
            unique: values(stream, &found.unique),
            reverse: values(stream, &found.reverse),
            counts: optional(&found.counts),
            features: optional(&found.features),
        }
    }
}

pub fn everything() -> Options {
    Options::default().counts(true).features(true)
}

impl Batch {
    /// One sample and one group for each feature.
    pub fn of(bases: &[i64], features: &[&[i64]]) -> Self {
        Self {
            bases: bases.to_vec(),
            groups: (0..bases.len() as i64).collect(),
            offsets: starts(features.iter().map(|ids| ids.len() as i64)),
            ids: features.concat(),
        }
    }

    pub fn tables(&self, stream: &Stream, element: Element) -> Tables {
        let [hash_size_cumsum, hash_size_offsets] = [&self.bases, &self.groups].map(|v| array(stream, v, element));
        Tables { hash_size_cumsum, hash_size_offsets }
    }

    pub fn arrays(&self, stream: &Stream, element: Element) -> [Array; 2] {
        [&self.offsets, &self.ids].map(|values| array(stream, values, element))
    }

    pub fn run(&self, stream: &Stream, element: Element, options: Options) -> Result<Found> {
        let [offsets, ids] = self.arrays(stream, element);
        let found = unique_indices(stream, &self.tables(stream, element), &offsets, &ids, options)?;
        assert_eq!([&found.lengths, &found.offsets, &found.unique].map(Array::element), [element; 3]);
        Ok(Found::read(stream, &found))
    }

    pub fn batch_size(&self) -> usize {
        (self.offsets.len() - 1) / (self.bases.len() - 1)
    }

    pub fn ids_of(&self, feature: usize) -> &[i64] {
        self.ids_between(feature * self.batch_size(), (feature + 1) * self.batch_size())
    }

    fn ids_between(&self, first_sample: usize, end: usize) -> &[i64] {
        &self.ids[self.offsets[first_sample] as usize..self.offsets[end] as usize]
    }

    /// The results with [`everything`], from a sorted map of the keys.
    pub fn expected(&self) -> Found {
        self.expected_with(&vec![self.batch_size(); self.bases.len() - 1])
    }

    pub fn expected_with(&self, batch_sizes: &[usize]) -> Found {
        let (features, firsts) = (batch_sizes.len(), starts(batch_sizes.iter().map(|&size| size as i64)));
        let ids_of = |t: usize| self.ids_between(firsts[t] as usize, firsts[t + 1] as usize);
        let keyed = || (0..features).flat_map(|t| ids_of(t).iter().map(move |&id| (self.bases[t] + id, id, t)));
        let mut seen = BTreeMap::new();
        for (key, id, feature) in keyed() {
            seen.entry(key).or_insert((id, 0, feature as i64)).1 += 1;
        }
        let keys: Vec<_> = seen.keys().copied().collect();
        let rank = |key| keys.partition_point(|&other| other < key) as i64;
        let before = |t: i64| if t as usize == features { keys.len() as i64 } else { rank(self.bases[t as usize]) };

        let mut lengths = Vec::new();
        for group in self.groups.windows(2) {
            let (count, samples) =
                (before(group[1]) - before(group[0]), firsts[group[1] as usize] - firsts[group[0] as usize]);
            lengths.extend((0..samples).map(|n| count / samples + i64::from(n < count % samples)));
        }
        Found {
            offsets: starts(lengths.iter().copied()),
            lengths,
            unique: seen.values().map(|entry| entry.0).collect(),
            reverse: keyed().map(|(key, ..)| rank(key)).collect(),
            counts: seen.values().map(|entry| entry.1).collect(),
            features: seen.values().map(|entry| entry.2).collect(),
        }
    }

    #[track_caller]
    pub fn check(&self, stream: &Stream, element: Element) {
        let (found, expected) = (self.run(stream, element, everything()).unwrap(), self.expected());
        let device = stream.device();
        if self.ids.len() + self.offsets.len() < 200 {
            assert_eq!(found, expected, "{device}, {element}: {self:?}");
        }
        assert!(found == expected, "{device}, {element}: {} ids in tables {:?}", self.ids.len(), self.bases);
    }

    /// Tables of all kinds side by side, with shared tables, empty features and ids past the end.
    pub fn random(seed: u64, element: Element) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let huge = if element == Element::I32 { 1 << 27 } else { 1 << 59 };
        let batch_size = rng.choice([1, 2, 7, 33, 300]).unwrap();
        let (mut sizes, mut groups, mut lengths, mut ids) = (vec![], vec![], vec![], vec![]);
        let tables = rng.usize(1..=8);
        for table in 0..tables {
            let rows = rng.choice([1, 31, 96, 97, 5000, 300_000, huge, huge]).unwrap();
            let features = rng.usize(1..=3);
            let real_group = if rng.bool() { 0 } else { features - 1 };
            sizes.extend((0..features).map(|n| if n + 1 == features { rows } else { 0 }));
            groups.extend((0..features).map(|n| if n == real_group { features as i64 } else { 0 }));

            let reach = if table + 1 == tables && rng.bool() { 3 * rows } else { rows };
            let mut pool: Vec<_> = (0..rng.choice([1, 20, 3000]).unwrap()).map(|_| rng.i64(0..reach)).collect();
            pool.extend([0, rows - 1]);
            for _ in 0..features {
                let longest = rng.choice([0, 1, 4, 12]).unwrap();
                for _ in 0..batch_size {
                    let length = rng.i64(0..=longest);
                    lengths.push(length);
                    ids.extend((0..length).map(|_| pool[rng.usize(..pool.len())]));
                }
            }
        }
        Self { bases: starts(sizes), groups: starts(groups), offsets: starts(lengths), ids }
    }
}
