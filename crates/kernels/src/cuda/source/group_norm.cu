// GroupNorm, in float64, with the variance summed around the mean. FIRST is the weight and SECOND the bias.

enum { GROUP_EXTREMES, GROUP_TOTALS, MOMENTS, PROJECTIONS };

// A power of two that keeps the group's squares normal. Only float64 storage needs one.
DEVICE double scale(const At& at) {
    if (sizeof(Stored) < 8) return 1;
    double extreme = at.sums(GROUP_EXTREMES).first;
    return extreme > 0x1p320 ? 0x1p-640 : extreme < 0x1p-320 && at.arguments.eps < 0x1p-640 ? 0x1p640 : 1;
}

DEVICE double centred(const At& at) {
    return at.get(X) * scale(at) - at.sums(GROUP_TOTALS).first * at.arguments.inverse_count;
}

DEVICE double normalised(const At& at) { return (centred(at) - at.sums(MOMENTS).first) * at.sums(MOMENTS).second; }

REDUCE(group_norm_total, Sum) { return {at.get(X) * scale(at), 0}; }

REDUCE(group_norm_moments, Sum) {
    double d = centred(at);
    return {d, d * d};
}

// Turns the moments into what is left of the mean, and the reciprocal of the deviation.
MAP(group_norm_statistics) {
    Pair& moments = at.sums(MOMENTS);
    double offset = moments.first * at.arguments.inverse_count;
    double variance = moments.second * at.arguments.inverse_count - offset * offset;
    if (variance < 0) variance = 0;
    double eps = at.arguments.eps;
    moments = {offset, 1 / (scale(at) == 1 ? sqrt(variance + eps) : hypot(sqrt(variance), sqrt(eps) * scale(at)))};
}

MAP(group_norm_forward) { at.put(OUT, normalised(at) * at.get_or(FIRST, 1) + at.get_or(SECOND, 0)); }

// Over a group, the two projections of the weighted gradient. Over a channel, with no weight, the gradients
// of the weight and the bias.
REDUCE(group_norm_projections, Sum) {
    double grad = at.get(GRAD) * at.get_or(FIRST, 1);
    return {grad * normalised(at), grad};
}

MAP(group_norm_backward) {
    Pair sums = at.sums(PROJECTIONS);
    double projected = (sums.second + normalised(at) * sums.first) * at.arguments.inverse_count;
    at.put(OUT, (at.get(GRAD) * at.get_or(FIRST, 1) - projected) * at.sums(MOMENTS).second * scale(at));
}

MAP(group_norm_parameter_gradients) {
    if (at.arguments.tensors[FIRST]) at.put(FIRST, at.sums(0).first);
    if (at.arguments.tensors[SECOND]) at.put(SECOND, at.sums(0).second);
}
