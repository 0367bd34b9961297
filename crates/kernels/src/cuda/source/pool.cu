// Adaptive average pooling. Each thread gathers one target from its window of the source X, in either direction.
// The walk carries the target's row and column as the offsets of FIRST and SECOND.

struct Span {
    Index start, end;
    __device__ Index size() const { return end - start; }
};

DEVICE Span window(Index index, const Divider& targets, const Divider& sources) {
    Index length = (Index)sources.divisor;
    return {floor_divide(index * length, targets), ceil_divide((index + 1) * length, targets)};
}

DEVICE Span window_of(const At& at, int axis) {
    return window(at.position.of[axis ? SECOND : FIRST], at.arguments.target[axis], at.arguments.source[axis]);
}

// In the backward pass, the extent of the forward window that a source is the gradient of.
DEVICE Index extent(const At& at, int axis, Index source) {
    return window(source, at.arguments.source[axis], at.arguments.target[axis]).size();
}

DEVICE double source(const At& at, Index row, Index column) {
    const i64* strides = at.arguments.source_strides;
    Offset offset = at.position.of[X] + (Offset)row * (Offset)strides[0] + (Offset)column * (Offset)strides[1];
    return widen(at.arguments.tensors[X][offset]);
}

template <bool backward>
DEVICE double accurate(const At& at) {
    Span rows = window_of(at, 0), columns = window_of(at, 1);
    double area = backward ? 1 : (double)rows.size() * columns.size();
    for (double scale = 1;; scale = 0x1p-64) {
        double sum = 0, lost = 0;
#pragma unroll 1
        for (Index row = rows.start; row < rows.end; ++row) {
#pragma unroll 1
            for (Index column = columns.start; column < columns.end; ++column) {
                double term = source(at, row, column) * scale, before = sum;
                if (backward) term /= (double)extent(at, 0, row) * extent(at, 1, column);
                sum += term;
                if (sizeof(Stored) == 8) lost += fabs(before) >= fabs(term) ? (before - sum) + term : (term - sum) + before;
            }
        }
        if (is_finite(sum)) return (sum + lost) / area / scale;
        // Only float64 can overflow on the way to a finite result.
        if (sizeof(Stored) < 8 || scale < 1) return sum;
    }
}

MAP(pool_forward) { at.put(OUT, accurate<false>(at)); }
MAP(pool_backward) { at.put(OUT, accurate<true>(at)); }

#ifdef STORAGE_16_BITS
// PyTorch casts an integer divisor to the storage dtype.
DEVICE float reciprocal(Index divisor) { return rounded(1 / rounded(divisor)); }

MAP(pool_forward_compatible) {
    Span rows = window_of(at, 0), columns = window_of(at, 1);
    float sum = 0;
#pragma unroll 1
    for (Index row = rows.start; row < rows.end; ++row)
#pragma unroll 1
        for (Index column = columns.start; column < columns.end; ++column) sum += (float)source(at, row, column);
    at.put(OUT, at.arguments.channels_last ? sum * reciprocal(rows.size() * columns.size()) : sum / rows.size() / columns.size());
}

// Adds in row-major order, which is one of the orders that PyTorch's atomic adds can take.
MAP(pool_backward_compatible) {
    Span rows = window_of(at, 0), columns = window_of(at, 1);
    if (at.arguments.source[0].divisor == 1 && at.arguments.source[1].divisor == 1) {
        // The gradient of a mean, which divides by multiplying with the float32 reciprocal.
        return at.put(OUT, (float)source(at, 0, 0) * (1 / (float)(extent(at, 0, 0) * extent(at, 1, 0))));
    }
    float sum = 0;
#pragma unroll 1
    for (Index row = rows.start; row < rows.end; ++row) {
#pragma unroll 1
        for (Index column = columns.start; column < columns.end; ++column) {
            float grad = source(at, row, column);
            Index height = extent(at, 0, row), width = extent(at, 1, column);
            float share = at.arguments.channels_last ? grad * rounded(reciprocal(height) * reciprocal(width))
                                                     : rounded(grad / rounded(width)) / rounded(height);
            sum = rounded(sum + rounded(share));
        }
    }
    at.put(OUT, sum);
}
#endif
