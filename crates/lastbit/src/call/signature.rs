//! What each input of a problem is to the call.

use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The reference leaves it alone.
    Argument,
    /// The reference changes it, and may read or keep its values. So it is an output too.
    Updated,
    /// The reference overwrites it without reading it. It is an output, and holds poison.
    Written,
    /// A module's parameter or buffer.
    Weight,
    /// The gradient that flows into one output.
    Upstream,
    /// A tensor that the reference captured or made.
    Constant,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Slot {
    pub name: String,
    pub role: Role,
    /// Reruns keep its values, by the user's wish or since the formula is specialised on them.
    pub held: bool,
}

impl Slot {
    /// Whether reruns must keep its values. A kernel may hold a transformed copy of a weight.
    pub fn is_fixed(&self) -> bool {
        self.held || matches!(self.role, Role::Written | Role::Weight | Role::Constant)
    }

    /// Whether a case gives it. The rest come with the reference.
    pub fn is_given(&self) -> bool {
        !matches!(self.role, Role::Weight | Role::Constant)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Signature {
    pub slots: Vec<Slot>,
    /// The gradients that the reference does not have, each with the reason.
    pub skipped: Vec<String>,
}

impl Signature {
    /// For each input, whether the reference has made it or the user holds it.
    pub(super) fn constants(&self) -> Vec<bool> {
        self.slots.iter().map(|slot| slot.held || slot.role == Role::Constant).collect()
    }

    pub fn fixed(&self) -> Vec<bool> {
        self.slots.iter().map(Slot::is_fixed).collect()
    }

    /// The inputs that have a role.
    pub fn places(&self, role: Role) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(move |&input| self.slots[input].role == role)
    }
}
