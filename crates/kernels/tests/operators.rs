//! The public interface against naive loops, on random shapes and strides, on the CPU and in the CUDA host build.
//! The tests of the Python package cover the 16-bit formats and the compatible mode, against PyTorch.

use lastbit_kernels::{
    AdaptiveAvgPool2d, DType, GroupNorm, GroupNormGradients, Layout, Mode, PNorm, Result, Tensor, TensorMut,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A float64 tensor with its own memory.
#[derive(Debug, Clone)]
struct Array {
    layout: Layout,
    memory: Vec<f64>,
}

impl Array {
    /// `seed` picks the values, the order of the axes, and which of them have gaps or run backwards.
    fn new(shape: &[usize], seed: u64) -> Self {
        let mut state = seed;
        let mut next = move || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            state >> 11
        };
        let mut order: Vec<_> = (0..shape.len()).collect();
        order.sort_by_cached_key(|_| next());
        let (mut strides, mut count) = (vec![0; shape.len()], 1);
        for axis in order {
            let step: isize = [1, 1, 1, 1, 1, 1, 2, -1][(next() >> 50) as usize];
            strides[axis] = count as isize * step;
            count *= shape[axis] * step.unsigned_abs();
        }
        let memory = (0..count).map(|_| next() as f64 / (1u64 << 51) as f64 - 1.5).collect();
        Self { layout: Layout::new(DType::F64, shape, &strides).unwrap(), memory }
    }

    fn read(&self, cuda: bool) -> Tensor<'_> {
        let tensor = Tensor::new(self.layout.clone(), bytemuck::cast_slice(&self.memory)).unwrap();
        if cuda { tensor.via_host_build().unwrap() } else { tensor }
    }

    fn write(&mut self, cuda: bool) -> TensorMut<'_> {
        let tensor = TensorMut::new(self.layout.clone(), bytemuck::cast_slice_mut(&mut self.memory)).unwrap();
        if cuda { tensor.via_host_build().unwrap() } else { tensor }
    }

    /// The index and the value of each element, in row-major order.
    fn elements(&self) -> Vec<(Vec<usize>, f64)> {
        let mut places = vec![(Vec::new(), -self.layout.byte_span().start / 8)];
        for (&size, stride) in self.layout.shape().iter().zip(self.layout.strides()) {
            let along = |(index, offset): (Vec<usize>, isize)| {
                (0..size).map(move |k| ([&index[..], &[k]].concat(), offset + k as isize * stride))
            };
            places = places.into_iter().flat_map(along).collect();
        }
        places.into_iter().map(|(index, offset)| (index, self.memory[offset as usize])).collect()
    }

    fn values(&self) -> Vec<f64> {
        self.elements().into_iter().map(|(_, value)| value).collect()
    }

    fn dot(&self, other: &Self) -> f64 {
        self.values().iter().zip(other.values()).map(|(a, b)| a * b).sum()
    }
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 1e-10 * (1.0 + expected.abs()), "{actual} is not {expected}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn p_norm_follows_its_definition(
        axes in prop::collection::vec((1..5usize, any::<bool>()), 1..6),
        p in prop_oneof![Just(1.0), Just(2.0), Just(3.0), 0.2..9.0, -4.0..-0.2f64],
        seeds: [u64; 4],
        cuda: bool,
    ) {
        let shape: Vec<_> = axes.iter().map(|axis| axis.0).collect();
        let reduced = |axis: usize| axes[axis].1 || axes.iter().all(|axis| !axis.1);
        let op = PNorm { p, dims: (0..axes.len()).filter(|&axis| axes[axis].1).map(|axis| axis as isize).collect(), keepdim: true };
        let (x, mut gradient) = (Array::new(&shape, seeds[0]), Array::new(&shape, seeds[1]));
        let layout = op.output_layout(&x.layout)?;
        let (mut norm, grad) = (Array::new(layout.shape(), seeds[2]), Array::new(layout.shape(), seeds[3]));
        op.forward(&x.read(cuda), &mut norm.write(cuda))?;
        op.backward(&grad.read(cuda), &x.read(cuda), &norm.read(cuda), Mode::Accurate, &mut gradient.write(cuda))?;

        let elements: Vec<_> = x.elements().into_iter().zip(gradient.values()).collect();
        for ((output, norm), grad) in norm.elements().into_iter().zip(grad.values()) {
            let members = elements.iter().filter(|((index, _), _)| (0..index.len()).all(|axis| reduced(axis) || index[axis] == output[axis]));
            assert_close(norm, members.clone().map(|((_, x), _)| x.abs().powf(p)).sum::<f64>().powf(p.recip()));
            members.for_each(|((_, x), gradient)| assert_close(*gradient, grad * x.signum() * (x.abs() / norm).powf(p - 1.0)));
        }
    }

    #[test]
    fn pooling_averages_its_windows_and_backward_is_its_transpose(
        shape in [1..3usize, 1..20usize, 1..8usize, 1..8usize],
        output_size in [1..9usize, 1..9usize],
        seeds: [u64; 4],
        cuda: bool,
    ) {
        let op = AdaptiveAvgPool2d { output_size };
        let (x, mut gradient) = (Array::new(&shape, seeds[0]), Array::new(&shape, seeds[1]));
        let layout = op.output_layout(&x.layout)?;
        let (mut pooled, grad) = (Array::new(layout.shape(), seeds[2]), Array::new(layout.shape(), seeds[3]));
        op.forward(&x.read(cuda), Mode::Accurate, &mut pooled.write(cuda))?;
        op.backward(&grad.read(cuda), &x.read(cuda), Mode::Accurate, &mut gradient.write(cuda))?;

        let inputs = x.elements();
        for (output, mean) in pooled.elements() {
            // An input and an output meet if their shares of the unit interval do.
            let meets = |input: &[usize], axis: usize| {
                let (i, o, inputs, outputs) = (input[axis], output[axis], shape[axis], output_size[axis - 2]);
                i * outputs < (o + 1) * inputs && o * inputs < (i + 1) * outputs
            };
            let window = inputs.iter().filter(|(input, _)| input[..2] == output[..2] && meets(input, 2) && meets(input, 3));
            assert_close(mean, window.clone().map(|(_, value)| value).sum::<f64>() / window.count() as f64);
        }
        assert_close(gradient.dot(&x), grad.dot(&pooled));
        assert_close(gradient.values().iter().sum(), grad.values().iter().sum());
    }

    #[test]
    fn group_norm_follows_its_definition(sizes in [1..3usize, 1..4usize, 1..7usize, 1..20usize], seeds: [u64; 8], cuda: bool) {
        let [samples, groups, per_group, pixels] = sizes;
        let (op, channels, size) = (GroupNorm { groups, eps: 0.01 }, groups * per_group, per_group * pixels);
        let [x, grad, mut y, mut of_x] = [0, 1, 2, 3].map(|k| Array::new(&[samples, channels, pixels], seeds[k]));
        let [weight, bias, mut of_weight, mut of_bias] = [4, 5, 6, 7].map(|k| Array::new(&[channels], seeds[k]));
        op.forward(&x.read(cuda), Some(&weight.read(cuda)), Some(&bias.read(cuda)), &mut y.write(cuda))?;
        let mut out = GroupNormGradients { x: of_x.write(cuda), weight: Some(of_weight.write(cuda)), bias: Some(of_bias.write(cuda)) };
        op.backward(&grad.read(cuda), &x.read(cuda), Some(&weight.read(cuda)), &mut out)?;

        let [x, grad, y, of_x, weight, bias] = [x, grad, y, of_x, weight, bias].map(|array| array.values());
        let (channel, mut sums) = (|k: usize| k / pixels % channels, vec![[0.0; 2]; channels]);
        for k in 0..x.len() {
            let mean = |term: &dyn Fn(usize) -> f64| (k / size * size..).take(size).map(term).sum::<f64>() / size as f64;
            let centre = mean(&|j| x[j]);
            let deviation = (mean(&|j| (x[j] - centre).powi(2)) + op.eps).sqrt();
            let (normalised, weighted) = (|j: usize| (x[j] - centre) / deviation, |j: usize| grad[j] * weight[channel(j)]);
            assert_close(y[k], normalised(k) * weight[channel(k)] + bias[channel(k)]);
            assert_close(of_x[k], (weighted(k) - mean(&weighted) - normalised(k) * mean(&|j| weighted(j) * normalised(j))) / deviation);
            sums[channel(k)][0] += grad[k] * normalised(k);
            sums[channel(k)][1] += grad[k];
        }
        for (kind, gradient) in [of_weight, of_bias].iter().enumerate() {
            gradient.values().into_iter().zip(&sums).for_each(|(actual, sums)| assert_close(actual, sums[kind]));
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let compute = || -> Result<Vec<Vec<f64>>> {
        let mut results = Vec::new();
        for seed in 0..6 {
            let x = Array::new(&[2, 6, 190, 210], seed);
            for dims in [vec![], vec![0, 2], vec![3]] {
                let op = PNorm { p: 2.5, dims, keepdim: false };
                let mut norm = Array::new(op.output_layout(&x.layout)?.shape(), 0);
                op.forward(&x.read(false), &mut norm.write(false))?;
                results.push(norm.memory);
            }
            let (mut of_x, mut of_weight) = (x.clone(), Array::new(&[6], 0));
            let mut out = GroupNormGradients { x: of_x.write(false), weight: Some(of_weight.write(false)), bias: None };
            GroupNorm { groups: 2, eps: 1e-5 }.backward(&x.read(false), &x.read(false), None, &mut out)?;
            results.extend([of_x.memory, of_weight.memory]);
        }
        Ok(results)
    };
    let with_threads =
        |count| rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(compute).unwrap();
    let alone = with_threads(1);
    assert!(with_threads(2) == alone && with_threads(7) == alone);
}

#[test]
fn unaligned_memory_is_read_and_written() -> Result<()> {
    let mut memory = [0.0f32; 5];
    let (input, output) = bytemuck::cast_slice_mut::<_, u8>(&mut memory)[1..].split_at_mut(8);
    input.copy_from_slice(bytemuck::cast_slice(&[3.0f32, -4.0]));
    let (op, x) =
        (PNorm { p: 2.0, dims: vec![], keepdim: false }, Tensor::new(Layout::contiguous(DType::F32, &[2])?, input)?);
    op.forward(&x, &mut TensorMut::new(op.output_layout(x.layout())?, output)?)?;
    assert_eq!(output[..4], 5.0f32.to_ne_bytes());
    Ok(())
}

#[test]
fn impossible_tensors_are_errors() -> Result<()> {
    fn message<T>(result: Result<T>) -> String {
        result.err().map(|error| error.to_string()).unwrap_or_default()
    }
    assert!(message(Layout::new(DType::F32, &[2], &[])).contains("does not match strides"));
    assert!(message(Layout::contiguous(DType::F32, &[usize::MAX, 3])).contains("too large"));
    assert!(message(Layout::new(DType::F32, &[3], &[isize::MIN])).contains("too large"));
    assert!(message(Tensor::new(Layout::contiguous(DType::F16, &[3])?, &[0; 5])).contains("spans 6 bytes, but 5"));
    assert!(
        message(TensorMut::new(Layout::new(DType::F16, &[2, 2], &[1, 1])?, &mut [0; 8])).contains("overlaps itself")
    );

    let (x, mut norm) = (Array::new(&[3], 0), Array::new(&[], 0));
    let mixed = PNorm { p: 2.0, dims: vec![], keepdim: false }.forward(&x.read(true), &mut norm.write(false));
    assert!(message(mixed).starts_with("p_norm: out is on the CPU, but x is on the host build"));
    Ok(())
}
