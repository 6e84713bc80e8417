//! The trees between hosts. A host is named by its *distance*: how far it lies after the tree's root.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// One hop, and a link to every host.
    Star,
    /// A hop for each host, and a link to each neighbour. The chains from all hosts make a ring.
    Chain,
    /// `log n` hops, over links that span powers of two.
    Binomial,
    /// `log n` hops, and at most three links. The leaves are the odd distances, so with a second tree that is
    /// shifted by one host, most hosts forward in one tree only.
    Binary,
}

impl Shape {
    pub fn parent(self, distance: usize, hosts: usize) -> Option<usize> {
        let bit = 1usize.checked_shl(distance.trailing_zeros())?;
        // Nodes of the binary tree are numbered in order, so a node's height is its count of trailing zeros.
        let above = (distance - bit) | (bit << 1);
        Some(match self {
            Self::Star => 0,
            Self::Chain => distance - 1,
            Self::Binary if above < hosts => above,
            Self::Binary | Self::Binomial => distance - bit,
        })
    }

    /// The children of each distance.
    pub fn children(self, hosts: usize) -> Vec<Vec<usize>> {
        let mut children = vec![Vec::new(); hosts];
        for child in 1..hosts {
            children[self.parent(child, hosts).expect("only the root has none")].push(child);
        }
        children
    }

    /// A host serves the trees in this order of its distances in them. Parents come before their children, and
    /// no link ever holds more than two messages.
    pub fn turn(self, distance: usize, hosts: usize) -> usize {
        match self {
            Self::Star | Self::Chain => distance,
            // The two halves of the tree go side by side, which halves the waits.
            Self::Binomial => {
                let half = hosts.next_power_of_two() / 2;
                distance % half * 2 + distance / half
            }
            Self::Binary => std::iter::successors(Some(distance), |&it| self.parent(it, hosts)).count(),
        }
    }
}

/// The parent of each of some hosts in the two trees of [`crate::Algorithm::Tree`].
pub fn double_binary_tree(hosts: usize) -> [Vec<Option<usize>>; 2] {
    let parent =
        |root, host| Some((Shape::Binary.parent((host + hosts - root) % hosts, hosts)? + root) % hosts);
    [0, 1].map(|root| (0..hosts).map(|host| parent(root, host)).collect())
}
