"""A call for every row of the table, and more where a row has branches.

Each entry gives some functions, then the arguments that each of them is called with. `f[2,3]` is a float32
tensor; `d`, `h`, `g`, `i`, `j`, `b` and `c` stand for float64, float16, bfloat16, int64, int32, bool and complex64.
"""

import re

DTYPES = {"f": "float32", "d": "float64", "h": "float16", "g": "bfloat16", "i": "int64", "j": "int32", "b": "bool"}
DTYPES["c"] = "complex64"

CALLS = """
abs neg negative positive conj sign sgn exp expm1 sin cos tan atan sinh cosh tanh asinh erf sinc ceil floor: f[5,7]
trunc frac round square deg2rad rad2deg isnan isinf isfinite isneginf isposinf isreal signbit stanh: f[5,7]
sqrt rsqrt log log2 log10 log1p lgamma gammaln digamma asin acos atanh acosh erfinv reciprocal logit: f[5,7]
i0 i0e i1 i1e nan_to_num T.__neg__ T.__pos__ T.__abs__ T.exp T.sqrt_ abs_: f[5,7]
logical_not bitwise_not bitwise_invert T.__invert__: b[9] | j[9]
polygamma multigammaln: f[9], 2
gammainc gammaincc nextafter: f[9], f[9]
add subtract multiply divide floor_divide remainder mod pow maximum minimum: f[4,5], f[5] | i[4,5], i[4,1]
fmax fmin atan2 hypot logaddexp copysign heaviside isclose allclose equal_all dist: f[4,5], f[4,5]
equal not_equal less_than less_equal greater_than greater_equal gcd lcm: i[6,5], i[6,5]
logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor T.__and__ T.__or__ T.__xor__: b[9], b[9]
bitwise_left_shift bitwise_right_shift T.__lshift__ T.__rshift__: j[9], j[9]
T.__rand__ T.__ror__ T.__rxor__: j[9], 5
T.__add__ T.__sub__ T.__mul__ T.__truediv__ T.__div__ T.__floordiv__ T.__mod__ T.__pow__: f[4,5], f[5] | i[7], 2
T.__radd__ T.__rsub__ T.__rmul__ T.__rtruediv__ T.__rfloordiv__ T.__rmod__ T.__rpow__: f[7], 2.5
T.__eq__ T.__ne__ T.__lt__ T.__le__ T.__gt__ T.__ge__: i[20], i[20] | f[9], 0.5
T.item: f[1]
T.__nonzero__ T.__bool__: b[1]
reshape: g[4,5], [5,4]
add: Tensor([4,3],"float32",is_contiguous=False,strides=[1,8]), f[4,3]
ldexp: f[6], j[6]
lerp: f[6], f[6], 0.25 | f[6], f[6], f[6]
add_n: [f[3,4], f[3,4], f[3,4]]
increment: f[1], 2.0
scale: f[6], 3.0, 0.5 | f[6], 3.0, 0.5, False | f[6], f[1]
clip: f[20], -0.5, 0.25 | f[20], f[1], f[1]
cast T.astype: f[20], "int32" | i[9], Dtype(float16)
cast T.astype: f[9], VarType(bfloat16) | f[9], type(numpy.bool_)
cast T.astype: f[9], type(int)
complex: f[3,1], f[4]
sum nansum mean nanmean prod max min amax amin logsumexp var std count_nonzero: f[3,4,5]
sum nansum mean nanmean prod max min amax amin logsumexp var std count_nonzero: f[3,4,5], [0,-1], keepdim=True
sum: j[3,4], i[] | f[3,4], 1, "float64"
var: f[9], None, False
all any: b[3,2,2], 1
trace diagonal: f[4,5], 1
cumsum logcumsumexp: f[3,4] | f[3,4], 0
cumprod diff: f[3,4], 1
trapezoid cumulative_trapezoid: f[3,4] | f[3,4], f[3,4]
linalg.vector_norm linalg.norm: f[3,4,5] | f[3,4,5], 3.0, 1 | f[3,4,5], 1, [0,2], True
linalg.matrix_norm: f[3,4]
renorm: f[3,4,5], 2.0, 1, 3.5
geometric.segment_sum geometric.segment_mean geometric.segment_max geometric.segment_min: f[9,3], j[9]
incubate.segment_sum incubate.segment_mean incubate.segment_max incubate.segment_min: f[9,3], j[9]
matmul mm T.__matmul__ T.matmul F.linear: f[3,4], f[4,5]
matmul: f[2,4,3], f[5,4], True, True
T.__rmatmul__: f[4,5], f[3,4]
bmm: f[2,3,4], f[2,4,5]
mv: f[3,4], f[4]
dot vecdot inner outer kron cross: f[4,3], f[4,3]
addmm: f[3,5], f[3,4], f[4,5], 0.5, 2.0
einsum: "ij,kj->ki", f[3,4], f[5,4]
tensordot: f[3,4,5], f[4,5,2] | f[3,4,5], f[4,1,5], [[1,0,2],[0,1]] | f[3,4], f[3,2], [0]
F.linear: f[2,3,4], f[4,5], f[5]
F.bilinear: f[2,3], f[2,4], f[5,3,4], f[1,5]
linalg.multi_dot: [f[2,3], f[3,4], f[4,2]]
linalg.matrix_power: f[4,4], 3 | f[4,4], -2
linalg.inv linalg.det linalg.slogdet linalg.cholesky linalg.eigvalsh linalg.svdvals linalg.pinv linalg.cond: f[2,4,4]
linalg.solve linalg.triangular_solve: f[4,4], f[4,2]
linalg.triangular_solve: f[4,4], f[4,2], False, True
linalg.cholesky_solve: f[4,2], f[4,4]
linalg.cov linalg.corrcoef: f[3,9] | f[9,3], False
linalg.eigh linalg.eig linalg.eigvals linalg.cholesky_inverse linalg.matrix_exp: f[4,4]
linalg.qr linalg.svd linalg.lu: f[2,5,3]
linalg.lu_unpack: f[3,3], j[3]
linalg.householder_product: f[4,3], f[3]
fft.fft fft.ifft fft.irfft fft.hfft: c[3,12] | c[5,3], 8, 0, "ortho"
fft.fft2 fft.ifft2 fft.irfft2 fft.hfft2 fft.fftn fft.ifftn fft.irfftn fft.hfftn: c[2,6,5]
fft.rfft fft.ihfft fft.rfft2 fft.ihfft2 fft.rfftn fft.ihfftn: f[2,6,5]
abs exp conj: c[3,4]
multiply divide matmul: c[4,4], c[4,4]
fft.fftshift fft.ifftshift: f[4,5]
F.relu F.relu6 F.silu F.swish F.mish F.hardswish F.softsign F.sigmoid F.log_sigmoid F.tanhshrink F.gelu F.elu: f[5,6]
F.celu F.selu F.leaky_relu F.hardtanh F.hardsigmoid F.hardshrink F.softshrink F.softplus F.thresholded_relu: f[5,6]
F.glu F.softmax F.log_softmax F.normalize incubate.nn.functional.swiglu: f[5,6]
F.gelu: f[30], True
F.softmax: f[3,4], 0, "float64"
F.prelu: f[2,3,4,4], f[3] | f[2,4,4,3], f[3], "NHWC" | f[9], f[1]
F.rrelu F.dropout F.dropout2d F.alpha_dropout: f[2,3,2,2], training=False
F.dropout3d: f[2,3,2,2,2], training=False
F.dropout: f[2,9], 0.25, training=False, mode="downscale_in_infer" | f[9], 0.0
incubate.nn.functional.fused_dropout_add: f[9], f[9], 0.0
F.maxout: f[2,6,2,2], 3 | f[2,2,2,6], 2, -1
F.batch_norm: f[4,3,2,5], f[3], f[3], f[3], f[3] | f[4,2,5,3], f[3], f[3], f[3], f[3], True, data_format="NHWC"
F.instance_norm: f[2,3,4,5], weight=f[3], bias=f[3]
F.layer_norm: f[4,3,5], [3,5], f[15], f[15]
F.group_norm: f[2,6,3,3], 2, 0.125, f[6], f[6] | f[2,3,3,6], 3, data_format="NHWC"
F.local_response_norm: f[2,6,3,3], 4, 0.5
F.scaled_dot_product_attention: f[2,5,4,8], f[2,5,2,8], f[2,5,2,8], is_causal=True
F.scaled_dot_product_attention: f[1,3,2,4], f[1,6,2,4], f[1,6,2,4], f[1,1,3,6]
F.embedding: i[3,4], f[5,3] | i[12], f[3,2], -1 | i[12], f[5,2], sparse=True
F.one_hot F.sequence_mask: i[7], 5
F.label_smooth: f[3,5] | f[3,5], f[5], 0.25
F.cosine_similarity F.pairwise_distance: f[4,6], f[4,6]
F.mse_loss F.l1_loss F.square_error_cost F.smooth_l1_loss F.kl_div: f[4,6], f[4,6]
F.binary_cross_entropy F.binary_cross_entropy_with_logits F.sigmoid_focal_loss F.poisson_nll_loss: f[4,6], f[4,6]
F.soft_margin_loss F.hinge_embedding_loss F.multi_label_soft_margin_loss: f[4,6], f[4,6], reduction="none"
F.binary_cross_entropy_with_logits: f[4,6], f[4,6], f[6], "sum", f[6]
F.cross_entropy F.nll_loss: f[9,4], i[9] | f[9,4], i[9], f[4], 2
F.cross_entropy: f[5,4], f[5,4], soft_label=True, reduction="none" | f[2,4,3], i[2,1,3], axis=1, reduction="none"
F.softmax_with_cross_entropy: f[5,4], i[5,1]
F.multi_margin_loss: f[5,4], i[5]
F.log_loss: f[6,1], f[6,1]
F.gaussian_nll_loss F.margin_ranking_loss: f[4,6], f[4,6], f[4,6]
F.ctc_loss: f[7,2,5], j[2,3], i[2], i[2]
F.conv1d F.conv1d_transpose: f[2,4,9], f[4,4,3], f[4], 2, 1
F.conv2d F.conv2d_transpose: f[2,4,7,6], f[4,4,3,2], f[4], [2,1], [1,0,0,1]
F.conv2d F.conv2d_transpose: f[1,6,6,4], f[4,2,2,2], groups=2, dilation=2, data_format="NHWC"
F.conv2d: f[1,2,7,6], f[3,2,2,3], stride=2, padding="SAME"
F.conv2d_transpose: f[1,2,4,4], f[2,3,3,3], stride=2, output_size=[10,9]
F.conv3d F.conv3d_transpose: f[1,2,4,4,4], f[2,2,2,2,2]
F.avg_pool1d F.max_pool1d F.adaptive_avg_pool1d F.adaptive_max_pool1d: f[2,3,10], 3
F.avg_pool2d F.max_pool2d F.adaptive_avg_pool2d F.adaptive_max_pool2d: f[2,3,7,8], [3,2]
F.avg_pool3d F.max_pool3d F.adaptive_avg_pool3d F.adaptive_max_pool3d: f[1,2,4,5,6], 2
F.avg_pool2d F.max_pool2d: f[1,7,8,2], 3, 2, 1, ceil_mode=True, data_format="NHWC" | f[1,2,6,6], 3, 2, "SAME"
F.avg_pool2d: f[1,2,7,7], 3, 2, 1, exclusive=False | f[1,2,6,6], 2, divisor_override=3
F.max_pool2d F.adaptive_max_pool2d: f[1,2,6,6], 2, return_mask=True
F.max_unpool1d: f[1,2,4], j[1,2,4], 2
F.max_unpool2d: f[1,2,3,3], j[1,2,3,3], 2
F.max_unpool3d: f[1,1,2,2,2], j[1,1,2,2,2], 2
F.lp_pool1d: f[1,2,9], 2.0, 3
F.lp_pool2d: f[1,2,6,6], 2.0, 2
F.unfold: f[1,2,5,5], 2, 1, 1
F.fold: f[1,8,9], [4,4], 2
F.pad F.zeropad2d: f[1,2,3,4], [1,0,2,1] | f[1,3,4,2], j[4], data_format="NHWC"
F.pad: f[2,3], [1,0,0,2], value=2.0 | f[1,2,5], [2,1], "reflect" | f[1,2,3,4], [1,0,2,1], "circular" | f[2,3,4,5], [1,2]
F.interpolate F.upsample: f[1,2,4,6], [8,9] | f[1,2,4,6], [7,9], mode="bilinear" | f[1,2,4,6], j[2], mode="bicubic"
F.interpolate: f[1,6,2], None, [1.7], "linear", False, 1, "NWC"
F.interpolate: f[1,1,3,4,5], [4,5,6], None, "trilinear", True
F.interpolate: f[1,2,6,6], [4,3], mode="area"
F.grid_sample: f[1,2,4,5], f[1,3,3,2]
F.affine_grid: f[2,2,3], [2,1,3,4]
F.pixel_shuffle F.pixel_unshuffle F.channel_shuffle: f[1,8,4,4], 2 | f[1,4,4,8], 2, "NHWC"
topk: f[4,9], 3 | f[30], k=i[], largest=False
sort argsort: f[4,6] | i[4,16], 1, True, True
argmax argmin cummax cummin median nanmedian: f[4,6] | f[4,6], 0
median: f[4,6], 1, True, "min"
kthvalue: f[4,6], 2
quantile nanquantile: f[4,6], 0.375, 1 | f[4,6], [0.25,0.5]
searchsorted bucketize: f[9], f[9]
nonzero where: b[4,5]
bincount: j[20] | j[20], f[20]
isin: i[20], i[3]
T.__getitem__: f[4,5,6], -1 | f[4,5,6], tuple(Ellipsis,None,slice(4,0,-2))
T.__getitem__: f[4,5,6], tuple(slice(None,None,None),i[3],i[3]) | f[4,5], b[4]
T.__getitem__: f[4,5], tuple(j[],slice(1,i[],None)) | f[4,5], [2,0]
T.__setitem__: f[4,5], tuple(1,slice(None,None,-2)), f[3] | f[9,2], i[4], f[4,2]
T.__setitem__: f[4,5], b[4,5], 2.0 | f[4,5], tuple(i[6],i[6]), f[6]
slice: f[5,6], [1,0], [-4,1], [100,3] | f[50], [0], [0], [i[]] | f[6,7], [0,1], j[2], j[2]
strided_slice: f[7,8], [0,1], [5,1], [1,7], [-2,3]
slice_scatter: f[4,6], f[4,2], [1], [1], [5], [2]
select_scatter: f[4,6], f[4], 1, 2
diagonal_scatter T.fill_diagonal_tensor: f[4,6], f[4], 1
T.fill_diagonal_ T.fill_ full_like: f[4,4], 2.5
crop: f[4,6], [2,-1], [1,2]
gather index_select: f[4,6], i[5], 1
gather: f[4,6], i[] | f[4,6], j[3], j[1]
index_sample take: f[4,6], i[4,3]
gather_nd: f[4,5,6], i[3,2,2]
take_along_axis: f[4,6], i[1,3], 1
put_along_axis: f[4,6], i[4,3], f[4,3], 1 | f[4,6], i[1,3], 2.0, 1, "add"
scatter: f[6,2], i[4], f[4,2] | f[3,2], i[5], f[5,2], False
scatter_nd_add: f[3,4,2], i[9,2], f[9,2]
scatter_nd: i[9,2], f[9,2], [3,4,2]
index_add: f[4,3], i[5], 0, f[5,3]
index_fill: f[4,3], i[2], 0, 2.0
index_put: f[4,5], tuple(i[6],i[6]), f[6] | f[2,3], tuple(i[9],i[9]), f[9], True
where: b[4,5], f[4,5], f[5] | b[9], 0.0, -2.5
masked_fill: f[4,5], b[5], 2.0
masked_select: f[4,5], b[4,5]
masked_scatter: f[4,5], b[4,5], f[7]
multiplex: [f[4,2], f[4,2], f[4,2]], j[4,1]
repeat_interleave: f[4,3], 2, 1 | f[4,3], j[4], 0
reshape T.reshape: f[4,6,5], [0,-1] | f[4,6,5], [i[],4,i[1]] | f[4,6,5], j[3]
view: f[4,6], [3,8]
view_as: f[4,6], f[3,8]
assign: f[3,4], f[3,4]
flatten: f[2,3,4], 1
unflatten: f[2,12], 1, [3,4]
squeeze unsqueeze: f[1,3,1], [0,2] | f[1,3,1], -1
transpose: f[2,3,4], [2,0,1]
t matrix_transpose rot90 tril triu diag diagflat diag_embed atleast_1d atleast_2d atleast_3d unbind unstack: f[3,4]
assign clone T.clone T.contiguous T.detach tolist zeros_like ones_like T.zero_: f[3,4]
numel shape rank is_empty is_complex is_floating_point T.dim T.__len__: f[3,4]
moveaxis: f[2,3,4], 0, 2
expand broadcast_to: f[3,1], [2,3,4] | f[3,1], j[3]
expand_as: f[3,1], f[2,3,4]
broadcast_tensors: [f[3,1], f[4]]
broadcast_shape: [3,1], [2,1,4]
tile: f[2,3], [2,1,2] | f[2,3], j[2]
concat stack hstack vstack dstack column_stack row_stack: [f[2,3], f[2,3]]
concat: tuple(f[2,3], f[2,3]), i[1]
split chunk tensor_split vsplit hsplit dsplit: f[4,4,4], 2
split: f[3,7], [2,-1,1], 1 | f[3,7], [j[1],2,j[1]], -1
tensor_split: f[7], [2,-2]
flip reverse: f[3,4], [1]
roll: f[3,4], 5 | f[3,4], [1,-2], [0,1]
unfold: f[9], 0, 3, 2
diag: f[3], 1, 2.0
meshgrid: f[3], f[2]
cartesian_prod: [f[3], f[2]]
full: [2,3], 0.1 | j[2], 7, "int64"
zeros ones: [2,3] | [i[],2], Dtype(int32)
arange: 7 | 1, 9, 3, "float32" | 0.3, 20.0, 0.2
linspace: -1.5, 2.25, 9
eye tril_indices triu_indices: 3, 4
vander: f[4], 3
fft.fftfreq fft.rfftfreq: 9, 0.5
real imag angle as_real: c[3,4]
as_complex frexp pdist: f[5,2]
polar cdist: f[5,3], f[5,3]
T.__rlshift__ T.__rrshift__: j[9], -37
shard_index: i[16,1], 13, 3, 1
combinations: f[4], 2 | f[3], 2, True
as_strided: f[4,6], [3,2], [6,2]
F.temporal_shift: f[6,8,2,2], 3 | f[4,2,2,7], 2, 0.2, data_format="NHWC"
nn.utils.parameters_to_vector: [f[2,3], f[4]]
mode: f[3,7] | j[5,3], 0, True
unique: i[12] | f[9,2], True, True, True, 0
unique_consecutive: i[3,4] | f[12,1], True, True, 0
linalg.matrix_rank: f[3,6,4] | d[3,5,5], d[3], True
signal.stft: f[2,40], 8 | f[40], 8, 3, 6, f[6], False, normalized=True
F.feature_alpha_dropout: f[2,3,2], training=False
incubate.softmax_mask_fuse: f[2,2,8,32], f[2,1,8,32]
F.smooth_l1_loss: h[4,6], f[4,6]
F.triplet_margin_loss F.triplet_margin_with_distance_loss: f[5,4], f[5,4], f[5,4], swap=True, reduction="none"
F.cosine_embedding_loss: f[6,3], f[6,3], j[6], 0.25
F.dice_loss: f[3,4,5], i[3,4,1]
F.gather_tree: i[4,2,3], i[4,2,3]
geometric.send_u_recv: f[5,2], j[6], j[6] | f[5,2], j[6], j[6], "mean", 3
geometric.send_ue_recv: f[4,2], f[9], j[9], j[9], "mul", "max"
geometric.send_uv: f[3,2], f[3,1], j[9], j[9], "div"
vision.ops.roi_align: f[2,3,9,8], f[4,4], j[2], tuple(3,2), 0.5 | f[2,3,8,8], f[3,4], j[2], 2, 1.0, 2, False
vision.ops.roi_pool: f[2,3,8,8], f[3,4], j[2], 2
vision.ops.deform_conv2d: f[2,4,5,4], f[2,24,3,4], f[4,2,3,2], f[4], [2,1], 1, [1,2], 2, 2, f[2,12,3,4]
vision.ops.distribute_fpn_proposals: f[24,4], 2, 5, 4, 224, rois_num=j[2]
vision.ops.nms: f[30,4], 0.2, f[30]
vision.ops.generate_proposals: f[2,3,5,6], f[2,12,5,6], f[2,2], f[90,4], f[90,4], 60, 40, 0.1, return_rois_num=True
vision.ops.box_coder: f[5,4], f[5,4], f[3,5,4], "decode_center_size", False
"""

# These rows only give valid values.
UNREFERENCED = """
geometric.sample_neighbors: i[12], i[5], i[3], 4
vision.ops.psroi_pool: f[2,8,8,8], f[3,4], j[2], 2
F.rnnt_loss: f[2,4,3,5], j[2,2], j[2], j[2]
bernoulli multinomial: f[2,5]
"""


def config(call):
    """A line in the real syntax."""
    call = re.sub(r"\b([fdhgijbc])(\[[\d,]*\])", lambda found: f'Tensor({found[2]},"{DTYPES[found[1]]}")', call)
    return "paddle." + re.sub(r"^T\.", "Tensor.", re.sub(r"^F\.", "nn.functional.", call))


def lines(entries):
    parts = (entry.split(": ", 1) for entry in entries.strip().splitlines())
    return [
        config(f"{name}({call})") for names, calls in parts for name in names.split() for call in calls.split(" | ")
    ]
