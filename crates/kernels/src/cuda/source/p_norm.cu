// The p-norm, in float64 around the extreme magnitude. FIRST is the saved norm.

enum { EXTREMES, TOTALS };

// What |x| is divided by, so that no power overflows.
DEVICE double pivot(const At& at) {
    double extreme = at.arguments.sums[EXTREMES] ? fabs(at.sums(EXTREMES).first) : 1;
    return extreme > 0 && is_finite(extreme) ? extreme : 1;
}

// Out of line, since it is long and has many callers.
static __device__ __noinline__ double power(double base, double exponent) {
    return exponent == 1 ? base : exponent == 2 ? base * base : exponent == 0.5 ? sqrt(base) : pow(base, exponent);
}

// (magnitude / pivot)^exponent * factor, by way of square roots if a step on the way leaves the range of float64.
static __device__ __noinline__ double scaled_power(double magnitude, double pivot, double exponent, double factor) {
    double ratio = magnitude / pivot, plain = power(ratio, exponent);
    if ((is_normal(ratio) && is_normal(plain)) || magnitude == 0 || !is_finite(magnitude)) return plain * factor;
    if (factor == 0 || !is_finite(factor)) return factor;
    double half = power(sqrt(magnitude) / sqrt(pivot), exponent);
    return half * factor * half;
}

// total^(1/p), corrected for the rounding of 1/p, which the logarithm of the result would magnify.
static __device__ __noinline__ double root(double total, double p) {
    double inverse = 1 / p, plain = power(total, inverse);
    double correction = fma(inverse, -p, 1.0) * inverse * log(total);
    return is_normal(plain) && is_finite(correction) ? plain + plain * correction : plain;
}

// Like PyTorch's sgn, +0 for either zero and for NaN.
DEVICE float sign(double x) { return (x > 0) - (x < 0); }

DEVICE float tie(double x, double norm) { return fabs(x) == norm || x != x; }

REDUCE(p_norm_total, Sum) {
    double x = at.get(X), p = at.arguments.p;
    if (p == 0) return {x != 0 ? 1.0 : 0.0, 0};
    if (p == 1) return {fabs(x), 0};
    if (!is_finite(p)) return {tie(x, fabs(at.sums(EXTREMES).first)), 0};
    return {scaled_power(fabs(x), pivot(at), p, 1), 0};
}

MAP(p_norm_forward) {
    double p = at.arguments.p;
    if (!is_finite(p)) return at.put(OUT, fabs(at.sums(EXTREMES).first));
    double total = at.sums(TOTALS).first;
    if (p == 0) return at.put(OUT, total);
    double relative = root(total, p);
    if (is_normal(relative) || !is_normal(total)) return at.put(OUT, pivot(at) * relative);
    // With a tiny p the root alone can leave the range that its product with the pivot is in.
    double half = root(total, 2 * p);
    at.put(OUT, pivot(at) * half * half);
}

// Stores (norm / pivot)^(1 - p) beside each total. Like PyTorch's, the gradient of a zero norm is zero.
MAP(p_norm_factor) {
    Pair& sums = at.sums(TOTALS);
    double p = at.arguments.p, relative = root(sums.first, p);
    sums.second = relative == 0 ? 0 : is_normal(sums.first) ? relative / sums.first : power(relative, 1 - p);
}

MAP(p_norm_backward) {
    double x = at.get(X), grad = at.get(GRAD), p = at.arguments.p;
    if (p == 0) return at.put(OUT, 0);
    if (p == 1) return at.put(OUT, sign(x) * grad);
    Pair sums = at.sums(TOTALS);
    if (!is_finite(p)) return at.put(OUT, sign(x) * (grad / sums.first * tie(x, fabs(at.sums(EXTREMES).first))));
    double factor = grad * sums.second;
    at.put(OUT, copysign(1.0, x) * (x == 0 ? 0 * factor : scaled_power(fabs(x), pivot(at), p - 1, factor)));
}

#ifdef STORAGE_16_BITS
// torch.pow(tensor, scalar) on CUDA. Some exponents are recognised before they are rounded, and some after.
static __device__ __noinline__ float torch_pow(float base, double exponent) {
    if (exponent == 0.5) return rounded(sqrtf(base));
    if (exponent == -0.5) return rounded(rsqrtf(base));
    if (exponent == -1) return rounded(1 / base);
    float stored = rounded((float)exponent);
    if (stored == 1) return base;
    if (stored == 2) return rounded(base * base);
    if (stored == 3) return rounded(rounded(base * base) * base);
    if (stored == -2) return rounded(1 / rounded(base * base));
    return rounded(powf(base, stored));
}

REDUCE(p_norm_saved_ties, Sum) { return {tie(at.get(X), at.get(FIRST)), 0}; }

DEVICE float torch_gradient(const At& at) {
    float x = at.get(X), grad = at.get(GRAD), norm = at.get(FIRST);
    double p = at.arguments.p;
    if (!is_finite(p)) return sign(x) * (rounded(grad / rounded(at.sums(TOTALS).first)) * tie(x, norm));
    if (p == 2) return grad * (norm == 0 ? 0 : rounded(x / norm));
    float of_x = p > 2 ? rounded(x * torch_pow(fabsf(x), p - 2)) : x == 0 ? 0 : sign(x) * torch_pow(fabsf(x), p - 1);
    if (p < 1) return rounded(of_x * grad) * torch_pow(norm, 1 - p);
    return of_x * (norm == 0 ? 0 : rounded(grad / torch_pow(norm, p - 1)));
}

MAP(p_norm_backward_compatible) { at.put(OUT, torch_gradient(at)); }
#endif
