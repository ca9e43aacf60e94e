//! Walks the ways to pick `size` of `count` positions, in lexicographic order.

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::alloc) struct Combination {
    pub positions: Vec<usize>,
    count: usize,
}

impl Combination {
    /// The first combination of `size` out of `count` positions, or `None` if `size` exceeds `count`.
    pub(crate) fn first(size: usize, count: usize) -> Option<Self> {
        (size <= count).then(|| Self::of((0..size).collect(), count))
    }

    /// The combination of the given `positions`, out of `count`.
    pub(crate) fn of(positions: Vec<usize>, count: usize) -> Self {
        Self { positions, count }
    }

    /// The next combination in lexicographic order.
    pub(crate) fn next(mut self) -> Option<Self> {
        let size = self.positions.len();
        let slot = (0..size).rfind(|&slot| self.positions[slot] < self.count - size + slot)?;
        let start = self.positions[slot] + 1;
        self.positions[slot..].iter_mut().zip(start..).for_each(|(position, value)| *position = value);
        Some(self)
    }

    /// The items at this combination's positions.
    pub(crate) fn pick<'a, T>(&'a self, items: &'a [T]) -> impl Iterator<Item = &'a T> {
        self.positions.iter().map(|&position| &items[position])
    }

    /// How many leading positions of a saved combination survive a slice-aliasing bug in kubelet before 1.38.
    /// Kubelet's buffer doubles as it grows, and later combinations overwrite what follows the last doubling.
    fn intact(&self) -> usize {
        (self.positions.len().next_power_of_two() / 2 + 1).min(self.positions.len())
    }

    /// This combination as the slice-aliasing bug in kubelet before 1.38 leaves it, once kubelet has visited every
    /// combination.
    pub(crate) fn overwritten_by_last(mut self) -> Self {
        let (intact, size) = (self.intact(), self.positions.len());
        (intact..size).for_each(|slot| self.positions[slot] = self.count - size + slot);
        self
    }

    /// This combination as the slice-aliasing bug in kubelet before 1.38 leaves it, when kubelet stops at the next
    /// combination.
    pub(crate) fn overwritten_by_next(self) -> Self {
        let intact = self.intact();
        self.clone().next().filter(|next| next.positions[..intact] == self.positions[..intact]).unwrap_or(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_walk_is_lexicographic() {
        let all = std::iter::successors(Combination::first(2, 4), |last| last.clone().next());
        let all: Vec<_> = all.map(|combination| combination.positions).collect();
        assert_eq!(all, [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]);
    }

    #[test]
    fn only_the_tail_past_a_doubling_is_overwritten() {
        for (size, expected) in
            [(3, &[0, 1, 2][..]), (4, &[0, 1, 2, 9]), (5, &[0, 1, 2, 3, 4]), (7, &[0, 1, 2, 3, 4, 8, 9])]
        {
            assert_eq!(Combination::first(size, 10).unwrap().overwritten_by_last().positions, expected);
        }
    }
}
