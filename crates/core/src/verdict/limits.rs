//! Every threshold that a verdict depends on, with its reason. `effort` has the caps on cost.

// How large an error may be. `z` is an element's error, beyond the output's own rounding, in deviations of a budget.

/// The largest `z` among up to [`MANY_ELEMENTS`]: chance gives more about once in a billion elements.
const LARGEST_Z: f64 = 6.0;
const MANY_ELEMENTS: f64 = 1e4;

/// The largest `z` among `count` elements. It grows as the largest of so many normal values does.
pub(super) fn z_limit(count: usize) -> f64 {
    LARGEST_Z * ((count as f64).ln() / MANY_ELEMENTS.ln()).max(1.0).sqrt()
}

/// The largest root mean square of `z`. One rounded statistic that moves a whole output reaches the root of 3.
pub(super) const LARGEST_RMS: f64 = 2.0;

/// Kernels that round as the reference does stay under this root mean square, so more asks for a cause.
pub(super) const USUAL_RMS: f64 = 1.0;

/// A budget counts each code near a boundary as half flipped. Few really flip, so they stay under this root mean square.
pub(super) const FLIPS_RMS: f64 = 0.6;

/// A right kernel of another form may overstep the largest `z` by this factor: under two bits.
pub(super) const MARGIN: f64 = 3.0;

/// No correlation between errors makes up for this `z`, where one element in [`HOPELESS_SHARE`] has it.
pub(super) const HOPELESS_Z: f64 = 200.0;
pub(super) const HOPELESS_SHARE: usize = 16;

/// An error under this share of a rounding of the output's typical value may be a tail that underflowed.
pub(super) const TAIL: f64 = 0.25;

// Power.

/// With more than this share of its elements unjudged, an output proves nothing.
pub(super) const MOST_UNJUDGED: f64 = 0.5;

/// From this share of unjudged elements on, it pays to narrow the budget by its signed samples.
pub(super) const SOME_UNJUDGED: f64 = 1.0 / 16.0;

/// Variances alone stay near the real error through this many sums in a row, as a norm or an attention has.
pub(super) const SHALLOW: usize = 4;

/// Beyond that depth, variances are trusted up to this many roundings of the output's typical value: of the
/// wide format, which long sums need, or of the working one.
pub(super) const TRUSTED_WIDE_ROUNDINGS: f64 = 160.0;
pub(super) const TRUSTED_ROUNDINGS: f64 = 4.0;

/// A true value within this many deviations of float64's own error is zero.
pub(super) const ZERO_DEVIATIONS: f64 = 100.0;

// Whether an error lasts.

/// Errors are capped at this many units, so that none outweighs all the others.
pub(super) const CAP: f64 = 50.0;

/// An error lasts if its mean over the nudged runs holds this share of its energy. Noise leaves one over the
/// number of runs, so the runs stop as soon as the share is under [`PASSING`].
pub(super) const LASTING: f64 = 0.8;
pub(super) const PASSING: f64 = 0.65;

/// Where one rounded statistic is the whole error, it can recur by chance a few times, but not so often.
pub(super) const NUDGES: u64 = 12;

/// A rounding that no nudge moves, as that of a constant, leaves at most the root of 3 deviations.
pub(super) const LARGEST_BIAS: f64 = 1.732;

// What a wider run shows.

/// Rounding error shrinks 8192 times or more in the next wider dtype. This much counts as gone.
pub(super) const COLLAPSE: f64 = 256.0;

/// A wider run with this many times the narrow one's error has read its inputs as the wrong dtype.
pub(super) const FAR_WORSE: f64 = 4.0;

// When a hypothesis counts.

/// A simulated form reproduces an error if it leaves less than this share of its energy. The kernel may well
/// round in some more places.
pub(super) const FORM_LEAVES: f64 = 0.4;

/// An edit must do far better, and better than any form by [`EDIT_LEAD`], since it accuses.
pub(super) const EDIT_LEAVES: f64 = 0.02;
pub(super) const EDIT_LEAD: f64 = 2.0;

/// A hypothesis that leaves less than this leaves nothing.
pub(super) const NOTHING_LEFT: f64 = 1e-4;

/// A hypothesis of a later rank must leave this many times less than an earlier one to take its place.
pub(super) const RANK_LEAD: f64 = 1.5;

/// An edit is named if this share of the elements then have the bits of a sound kernel, or else if it
/// leaves no more than [`NAMED_LEAVES`]. A near miss is right to accuse, but names the wrong cause.
pub(super) const NAMED_SHARE: f64 = 0.98;
pub(super) const NAMED_LEAVES: f64 = 1e-3;

/// What a hypothesis leaves is counted beyond this many deviations of the tight budget.
pub(super) const SLACK_DEVIATIONS: f64 = 3.0;

/// One of dozens of hypotheses can reproduce fewer elements than this by chance.
pub(super) const FEWEST_REPRODUCED: usize = 8;

/// A name needs this many wrong elements in all runs together, as a scalar has in four.
pub(super) const FEWEST_NAMED: usize = 4;

/// A fitted number is a rounded constant if it is within this share of a rounding of one.
pub(super) const SAME_ROUNDING: f64 = 1.0 / 32.0;

/// A form's budget must be this much wider than the one that was broken, or the form changes nothing.
pub(super) const WIDER_BUDGET: f64 = 1.5;

/// An error that fills less of a form's budget than this, as a root mean square of `z`, is no evidence for it.
pub(super) const LEAST_FILL: f64 = 0.003;

/// TF32 passes, so an error must fill more of its budget.
pub(super) const LEAST_TF32_FILL: f64 = 0.05;

/// A total that has stalled is short of the truth by a tenth or more.
pub(super) const STALLED: f64 = 0.9;

/// A form such as `1 + tanh(x)` errs by up to this many wide roundings of a typical result.
pub(super) const LOST_ROUNDINGS: f64 = 4.0;

/// Lost digits are small beside the output's typical value.
pub(super) const LOST_SHARE: f64 = 0.5;

// Probes.

/// Inputs show an edit if it moves an element by this many roundings, or by this share, whichever is more.
pub(super) const VISIBLE_ROUNDINGS: f64 = 16.0;
pub(super) const VISIBLE_SHARE: f64 = 1e-4;

/// The smallest default epsilon of the common norms, which a port may use in place of a smaller one.
pub(super) const USUAL_EPSILON: f64 = 1e-6;

// Patterns.

/// A region is named only if chance would put all offenders in it less often than this.
pub(super) const CHANCE: f64 = 1e-3;

// Quantisation schemes. A cost is the error of the scheme's simulation, as a root mean square of `z`.

/// Right kernels differ in their blocks, scales and order, and stay under this multiple of the cost.
pub(super) const NOISE_LIMIT: f64 = 1.4;

/// One row or column stays under this multiple.
pub(super) const LINE_LIMIT: f64 = 1.75;

/// A simulation that happens to be nearly exact, as on few or round values, still counts as this cost.
pub(super) const LEAST_COST: f64 = 0.6;

/// An error under this share of a scheme's cost is no sign of that scheme. One factor alone costs 0.7.
pub(super) const LEAST_COST_SHARE: f64 = 0.5;

/// Clipping and flushing shrink results. Other right kernels shrink them by up to this share of their noise more.
pub(super) const SLOPE_SHARE: f64 = 0.25;

/// Under quantisation noise, an edit accuses if it leaves less than this share of the error's energy.
pub(super) const EDIT_LEAVES_OF_NOISE: f64 = 0.7;

// Linear algebra.

/// Up to this multiple of the backward-error bound a residual is lost digits: it is still under a thousandth in float32.
pub(super) const LOSSY_BREACH: f64 = 300.0;

// Random references.

/// With its deviation known from 32 runs, chance takes a statistic this far once in 100 million times.
pub(super) const CHANCE_DEVIATIONS: f64 = 8.0;

/// With fewer random elements the statistics are too far from normal to accuse.
pub(super) const FEWEST_RANDOM: usize = 256;

/// A pass must rule out a rate that is off by more than this.
pub(super) const LARGEST_UNSEEN_BIAS: f64 = 0.1;

/// A value is a possible one within this many roundings of itself, and this many wide ones of a typical value.
pub(super) const RANDOM_ROUNDINGS: f64 = 6.0;
pub(super) const RANDOM_WIDE_ROUNDINGS: f64 = 64.0;

// The sampled basis.

/// A truth that is noisier than this many float32 roundings, and than half a rounding of the storage format,
/// was not computed in float64 and is no truth.
pub(super) const NOISIEST_TRUTH: f64 = 256.0;
