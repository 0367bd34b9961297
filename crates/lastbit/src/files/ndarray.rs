//! NumPy's arrays and scalars inside a pickle. `paddle.save` writes its tensors so.

use lastbit_core::{DType, Result, Tensor, ensure};

use super::pickle::{Call, Object, Pickle, Ref};
use super::{Hints, npy};

pub(super) struct Array {
    dtype: Ref,
    /// A scalar has none.
    shape: Option<Ref>,
    is_fortran: bool,
    /// The order to put the stored axes in.
    axes: Option<Ref>,
    /// Bytes; in an array of objects, their list.
    pub data: Ref,
}

impl Array {
    pub fn made_by(pickle: &Pickle, call: &Call) -> Option<Self> {
        let state = call.state.map_or(&[][..], |state| pickle.items(state));
        let array = match (&pickle.text(call.function)[..], pickle.items(call.arguments), state) {
            ("scalar", &[dtype, data], _) => Self { dtype, shape: None, is_fortran: false, axes: None, data },
            ("_reconstruct", _, &[_version, shape, dtype, order, data]) => {
                let is_fortran = matches!(pickle.objects[order], Object::Bool(true) | Object::Int(1));
                Self { dtype, shape: Some(shape), is_fortran, axes: None, data }
            }
            ("_frombuffer", &[data, dtype, shape, order, ref axes @ ..], _) => {
                let axes = axes.first().copied().filter(|_| pickle.text(order) == "K");
                Self { dtype, shape: Some(shape), is_fortran: pickle.text(order) == "F", axes, data }
            }
            _ => return None,
        };
        pickle.call_of(array.dtype, "dtype").map(|_| array)
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_none()
    }

    /// A code such as `f4`, or the name of a type from ml_dtypes; and whether it is big-endian.
    fn code(&self, pickle: &Pickle) -> (String, bool) {
        let call = pickle.call_of(self.dtype, "dtype");
        let code = call.and_then(|call| pickle.items(call.arguments).first());
        let order = call.and_then(|call| pickle.items(call.state?).get(1));
        (code.map(|&code| pickle.text(code)).unwrap_or_default(), order.is_some_and(|&order| pickle.text(order) == ">"))
    }

    /// Not objects, texts or times.
    pub fn holds_numbers(&self, pickle: &Pickle) -> bool {
        !self.code(pickle).0.starts_with(['O', 'U', 'S', 'M', 'm'])
    }

    /// Paddle saves bfloat16 as `uint16`, and has no other use for that.
    pub fn tensor(&self, pickle: &Pickle, hints: &Hints, is_paddle: bool) -> Result<Tensor> {
        let (code, big_endian) = self.code(pickle);
        let dtype = match &code[..] {
            "u2" if is_paddle => DType::BFloat16,
            name if name.contains("float") => DType::parse(name)?,
            code => npy::dtype_of(code, hints)?,
        };
        let shape = self.shape.map(|shape| pickle.sizes(shape)).transpose()?.unwrap_or_default();
        let tensor = npy::tensor(pickle.data(self.data)?, dtype, &shape, big_endian, self.is_fortran)?;
        let Some(axes) = self.axes else { return Ok(tensor) };
        let axes = pickle.sizes(axes)?;
        let is_permutation = axes.len() == shape.len() && (0..shape.len()).all(|axis| axes.contains(&axis));
        ensure!(is_permutation, "{axes:?} is no order of its {} axes", shape.len());
        Ok(tensor.permuted(&axes))
    }
}
