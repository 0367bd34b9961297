//! The built-in kernels as an implementation: `--impl lastbit` and `--impl lastbit:compatible`.

use std::sync::Arc;

use lastbit_core::formula::Formula;
use lastbit_core::formula::builtin::{Builtin, canonical};
use lastbit_core::verdict::Implementation;
use lastbit_core::{Error, Result, Tensor, ensure};
use lastbit_kernels::{
    self as kernels, AdaptiveAvgPool2d, GroupNorm, GroupNormGradients, Layout, Mode, PNorm, TensorMut,
};

/// The kernels of `builtin`, with the inputs and outputs of `formula`, which is that operator's.
pub fn implementation(builtin: &Builtin, formula: &Formula, compatible: bool) -> Result<Box<dyn Implementation>> {
    let mode = if compatible { Mode::Compatible } else { Mode::from_env() };
    let place = |name| formula.inputs().iter().position(|input| canonical(&input.name) == name);
    let places = ["x", "weight", "bias"].map(place);
    let gradients: Vec<_> = formula.outputs().iter().map(|output| output.gradient).collect();
    let (builtin, input_count) = (builtin.clone(), formula.inputs().len());

    Ok(Box::new(move |inputs: &[Tensor]| {
        let name = builtin.name();
        ensure!(inputs.len() == input_count, "{name}: expected {input_count} tensors, but got {}", inputs.len());
        let [x, weight, bias] = places.map(|place| place.map(|place| borrow(name, &inputs[place])).transpose());
        let x = x?.ok_or_else(|| Error::Raised(format!("{name}: the tensor x is missing")))?;
        let call =
            Call { operator: Operator::new(&builtin, x.layout().shape()), x, weight: weight?, bias: bias?, mode };
        let result = call.forward().map_err(failed)?;
        let dtype = inputs[places[0].expect("x was found")].dtype();
        let result = result.into_tensor(dtype)?;

        // One backward pass serves all the gradients under the same upstream gradient, which are listed together.
        let mut outputs = Vec::new();
        for group in gradients.chunk_by(|a, b| a.map(|a| a.upstream) == b.map(|b| b.upstream)) {
            let Some(first) = group[0] else {
                outputs.push(result.clone());
                continue;
            };
            let ones = || Tensor::from_blocks(dtype, result.shape(), |_, values| values.fill(1.0));
            let upstream = first.upstream.map_or_else(ones, |place| inputs[place].clone());
            let passes = call.backward(&borrow(name, &upstream)?, &borrow(name, &result)?).map_err(failed)?;
            let passes = passes.into_iter().map(|gradient| gradient.into_tensor(dtype)).collect::<Result<Vec<_>>>()?;
            for gradient in group.iter().flatten() {
                let found = places.iter().zip(&passes).find(|(place, _)| **place == Some(gradient.input));
                outputs.push(
                    found
                        .ok_or_else(|| Error::Raised(format!("{name}: input {} has no gradient", gradient.input)))?
                        .1
                        .clone(),
                );
            }
        }
        Ok(outputs)
    }))
}

fn failed(error: kernels::Error) -> Error {
    Error::Raised(error.to_string())
}

fn borrow<'a>(operator: &str, tensor: &'a Tensor) -> Result<kernels::Tensor<'a>> {
    let unsupported = || Error::Raised(format!("{operator}: the built-in kernels do not take {}", tensor.dtype()));
    let dtype = kernels::DType::from_name(tensor.dtype().name()).ok_or_else(unsupported)?;
    let layout = Layout::new(dtype, tensor.shape(), tensor.strides()).map_err(failed)?;
    let (memory, first) = tensor.memory();
    let lowest = first.saturating_add_signed(layout.byte_span().start);
    kernels::Tensor::new(layout, memory.get(lowest..).unwrap_or_default()).map_err(failed)
}

/// A result that is being computed.
struct Buffer {
    layout: Layout,
    bytes: Vec<u8>,
}

impl Buffer {
    fn new(layout: Layout) -> Self {
        Self { bytes: vec![0; layout.byte_span().len()], layout }
    }

    fn filled(layout: Layout, kernel: impl FnOnce(&mut TensorMut) -> kernels::Result<()>) -> kernels::Result<Self> {
        let mut buffer = Self::new(layout);
        kernel(&mut buffer.view()?)?;
        Ok(buffer)
    }

    fn view(&mut self) -> kernels::Result<TensorMut<'_>> {
        TensorMut::new(self.layout.clone(), &mut self.bytes)
    }

    fn into_tensor(self, dtype: lastbit_core::DType) -> Result<Tensor> {
        Tensor::strided(dtype, self.layout.shape(), self.layout.strides(), 0, Arc::new(self.bytes))
    }
}

enum Operator {
    PNorm(PNorm),
    Pool(AdaptiveAvgPool2d),
    GroupNorm(GroupNorm),
}

impl Operator {
    fn new(builtin: &Builtin, shape: &[usize]) -> Self {
        match *builtin {
            Builtin::PNorm { p, ref dim, keepdim } => {
                Self::PNorm(PNorm { p, dims: dim.iter().flatten().map(|&axis| axis as isize).collect(), keepdim })
            }
            Builtin::AdaptiveAvgPool2d { output_size: [height, width] } => {
                // The kernel reports a tensor with too few axes.
                let image = shape.last_chunk().unwrap_or(&[1, 1]);
                Self::Pool(AdaptiveAvgPool2d { output_size: [height.unwrap_or(image[0]), width.unwrap_or(image[1])] })
            }
            Builtin::GroupNorm { num_groups, eps } => Self::GroupNorm(GroupNorm { groups: num_groups, eps }),
        }
    }
}

struct Call<'a> {
    operator: Operator,
    x: kernels::Tensor<'a>,
    weight: Option<kernels::Tensor<'a>>,
    bias: Option<kernels::Tensor<'a>>,
    mode: Mode,
}

impl Call<'_> {
    fn forward(&self) -> kernels::Result<Buffer> {
        let (x, weight, bias) = (&self.x, self.weight.as_ref(), self.bias.as_ref());
        match &self.operator {
            Operator::PNorm(op) => Buffer::filled(op.output_layout(x.layout())?, |out| op.forward(x, out)),
            Operator::Pool(op) => Buffer::filled(op.output_layout(x.layout())?, |out| op.forward(x, self.mode, out)),
            Operator::GroupNorm(op) => {
                Buffer::filled(op.output_layout(x.layout())?, |out| op.forward(x, weight, bias, out))
            }
        }
    }

    /// The gradients of `x` and, for GroupNorm, of the weight and the bias.
    fn backward(&self, grad: &kernels::Tensor, result: &kernels::Tensor) -> kernels::Result<Vec<Buffer>> {
        let (x, mode) = (&self.x, self.mode);
        Ok(match &self.operator {
            Operator::PNorm(op) => {
                vec![Buffer::filled(op.gradient_layout(x.layout())?, |out| op.backward(grad, x, result, mode, out))?]
            }
            Operator::Pool(op) => {
                vec![Buffer::filled(op.gradient_layout(x.layout())?, |out| op.backward(grad, x, mode, out))?]
            }
            Operator::GroupNorm(op) => {
                let (like_x, parameter) = op.gradient_layouts(x.layout())?;
                let [mut of_x, mut of_weight, mut of_bias] = [like_x, parameter.clone(), parameter].map(Buffer::new);
                let mut out = GroupNormGradients {
                    x: of_x.view()?,
                    weight: Some(of_weight.view()?),
                    bias: Some(of_bias.view()?),
                };
                op.backward(grad, x, self.weight.as_ref(), &mut out)?;
                vec![of_x, of_weight, of_bias]
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use lastbit_core::numbers::random::Key;
    use lastbit_core::verdict::{Problem, Verdict};
    use lastbit_core::{DType, Draw};
    use serde_json::{Value, json};

    use super::*;

    /// The verdict on the kernels, with gradients, for tensors of these names and shapes.
    fn verdict(
        operator: &str,
        attributes: &Value,
        tensors: &[(&str, &[usize])],
        dtype: DType,
        compatible: bool,
    ) -> Result<Verdict> {
        let builtin = Builtin::parse(operator, attributes.as_object().unwrap())?;
        let arguments: Vec<_> = tensors.iter().map(|&(name, shape)| (name, dtype, shape)).collect();
        let formula = Arc::new(builtin.formula(&arguments, true)?);
        let draw = |input: &lastbit_core::formula::Input| {
            Draw::NORMAL.tensor(Key::new(0).named(&input.name), dtype, &input.shape)
        };
        let inputs: Vec<_> = formula.inputs().iter().map(draw).collect();
        let mut kernels = implementation(&builtin, &formula, compatible)?;
        let outputs = kernels.run(&inputs)?;
        Ok(Problem::new(formula, inputs)?.judge(&outputs, Some(&mut *kernels)).verdict())
    }

    #[test]
    fn the_default_kernels_are_sound_and_the_compatible_ones_round_in_16_bits() -> Result<()> {
        let (image, channels): (&[usize], &[usize]) = (&[2, 6, 7, 9], &[6]);
        let cases = [
            ("p_norm", json!({"p": 2.5, "dim": [1, -1]}), vec![("x", image)], Verdict::Rounded),
            ("adaptive_avg_pool2d", json!({"output_size": [null, 5]}), vec![("input", image)], Verdict::Rounded),
            (
                "group_norm",
                json!({"num_groups": 3}),
                vec![("bias", channels), ("x", image), ("weight", channels)],
                Verdict::Sound,
            ),
            ("group_norm", json!({"num_groups": 2}), vec![("x", image), ("bias", channels)], Verdict::Sound),
        ];
        for (operator, attributes, tensors, in_compatible_mode) in cases {
            for dtype in ["float16", "bfloat16", "float32", "float64"] {
                assert_eq!(
                    verdict(operator, &attributes, &tensors, DType::parse(dtype)?, false)?,
                    Verdict::Sound,
                    "{operator} {dtype}"
                );
            }
            assert_eq!(
                verdict(operator, &attributes, &tensors, DType::parse("float16")?, true)?,
                in_compatible_mode,
                "{operator}"
            );
        }
        Ok(())
    }

    #[test]
    fn other_dtypes_are_refused() -> Result<()> {
        let refusal = verdict("p_norm", &json!({}), &[("x", &[3])], DType::parse("float8_e5m2")?, false);
        assert_eq!(refusal, Err(Error::Raised("p_norm: the built-in kernels do not take float8_e5m2".into())));
        Ok(())
    }
}
