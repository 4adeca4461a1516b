//! The form in which the doubts' trees keep an id.

use crate::key::Id;

/// The 12 bytes that an id really has. The trees are a third smaller with these than with a `u128`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackedId([u8; 12]);

impl PackedId {
    pub const MIN: Self = Self([0; 12]);
    pub const MAX: Self = Self([255; 12]);

    pub fn of(id: Id) -> Self {
        let [_, _, _, _, packed @ ..] = id.0.to_be_bytes();
        Self(packed)
    }

    pub fn id(self) -> Id {
        let mut bytes = [0; 16];
        bytes[4..].copy_from_slice(&self.0);
        Id(u128::from_be_bytes(bytes))
    }
}
