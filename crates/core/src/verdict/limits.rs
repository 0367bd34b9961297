//! Every threshold that a verdict depends on, with its reason. `effort` has the caps on cost.

use crate::arithmetic::Model;

// How large an error may be. `z` is an element's error, beyond the output's own rounding, in deviations of a budget.

/// The largest `z` among up to [`MANY_ELEMENTS`]: chance gives more about once in a billion elements.
const MAX_Z: f64 = 6.0;
const MANY_ELEMENTS: f64 = 1e4;

/// The largest `z` among `count` elements. It grows as the largest of so many normal values does.
pub fn z_limit(count: usize) -> f64 {
    MAX_Z * ((count as f64).ln() / MANY_ELEMENTS.ln()).max(1.0).sqrt()
}

/// The largest root mean square of `z`. One rounded statistic that moves a whole output reaches the root of 3.
pub const MAX_RMS: f64 = 2.0;

/// Kernels that round as the reference does stay under this root mean square, so more asks for a cause.
pub const USUAL_RMS: f64 = 1.0;

/// A budget counts each code near a boundary as half flipped. Few really flip, so they stay under this root mean square.
pub const FLIPS_RMS: f64 = 0.6;

/// A right kernel of another form may overstep the largest `z` by this factor: under two bits.
pub const MARGIN: f64 = 3.0;

/// No correlation between errors makes up for this `z`, where one element in [`HOPELESS_SHARE`] has it.
pub const HOPELESS_Z: f64 = 200.0;
pub const HOPELESS_SHARE: usize = 16;

/// A kernel that rounds inside has at least this share of each window outside the tight budget.
pub const ROUNDED_SHARE: f64 = 1.0 / 32.0;

/// An error under this share of a rounding of the output's typical value may be a tail that underflowed.
pub const TAIL: f64 = 0.25;

// Power.

/// With more than this share of its elements unjudged, an output proves nothing.
pub const MAX_UNJUDGED: f64 = 0.5;

/// A pass must rule out a whole output that is off by this share.
pub const COARSEST_RESOLUTION: f64 = 0.1;

/// A budget with this resolution is safely below that, and need not be narrowed for it.
pub const FINE_RESOLUTION: f64 = 0.08;

/// A factor of up to this many roundings on a few elements may pass as harmless.
pub const HARMLESS_ROUNDINGS: f64 = 5.0;

/// From this share of unjudged elements on, it pays to narrow the budget by its signed samples.
pub const SOME_UNJUDGED: f64 = 1.0 / 16.0;

/// Variances alone stay near the real error through this many sums in a row, as a norm or an attention has.
pub const SHALLOW: usize = 4;

/// Beyond that depth, variances are trusted up to this many roundings of the output's typical value: of the
/// wide format, which long sums need, or of the working one.
const TRUSTED_WIDE_ROUNDINGS: f64 = 160.0;
const TRUSTED_ROUNDINGS: f64 = 4.0;

/// That deviation, as a share of the typical value.
pub fn trusted_deviation(model: Model) -> f64 {
    (TRUSTED_WIDE_ROUNDINGS * model.wide.unit_roundoff()).max(TRUSTED_ROUNDINGS * model.working.unit_roundoff())
}

/// An error is far inside that deviation if its root mean square is at most this share of it.
pub const FAR_INSIDE: f64 = 0.25;

/// A true value within this many deviations of float64's own error is zero.
pub const ZERO_DEVIATIONS: f64 = 100.0;

// Whether an error lasts.

/// Errors are capped at this many units, so that none outweighs all the others.
pub const CAP: f64 = 50.0;

/// An error lasts if its mean over the nudged runs holds this share of its energy. Noise leaves one over the
/// number of runs, so the runs stop as soon as the share is under [`PASSING`].
pub const LASTING: f64 = 0.8;
pub const PASSING: f64 = 0.65;

/// Where one rounded statistic is the whole error, it can recur by chance a few times, but not so often.
pub const NUDGES: u64 = 12;

/// A rounding that no nudge moves, as that of a constant, leaves at most the root of 3 deviations.
pub const MAX_BIAS: f64 = 1.732;

/// Rounding alone leaves less than this share of an error's energy the same from one nudged run to the next.
pub const STEADY_SHARE: f64 = 0.15;

// The sign of an error.

/// A factor on a step accuses if it is this many standard errors from zero. One run only chooses the steps to try,
/// which takes fewer.
pub const SIGN_ERRORS: f64 = 6.0;
pub const SCREENING_ERRORS: f64 = 4.0;

/// A cast that drops bits makes a value 0.72 roundings too small on average, and a kernel may have two in a row.
pub const TRUNCATIONS: f64 = 1.6;

// Ties.

/// An output shows which way a kernel decided if the other way would add this much to its sum of squared `z`.
pub const SHOWS_CHOICE: f64 = 16.0;

// What a wider run shows.

/// Rounding error shrinks 8192 times or more in the next wider dtype. This much counts as gone.
pub const COLLAPSE: f64 = 256.0;

/// A wider run with this many times the narrow one's error has read its inputs as the wrong dtype.
pub const FAR_WORSE: f64 = 4.0;

// When a hypothesis counts.

/// A simulated form reproduces an error if it leaves less than this share of its energy. The kernel may well
/// round in some more places.
pub const FORM_LEAVES: f64 = 0.4;

/// An edit must do far better, and better than any form by [`EDIT_LEAD`], since it accuses.
pub const EDIT_LEAVES: f64 = 0.02;
pub const EDIT_LEAD: f64 = 2.0;

/// A hypothesis that leaves less than this leaves nothing.
pub const NOTHING_LEFT: f64 = 1e-4;

/// A hypothesis of a later rank must leave this many times less than an earlier one to take its place.
pub const RANK_LEAD: f64 = 1.5;

/// An edit is named if this share of the elements then have the bits of a sound kernel, or else if it
/// leaves no more than [`NAMED_LEAVES`]. A near miss is right to accuse, but names the wrong cause.
pub const NAMED_SHARE: f64 = 0.98;
pub const NAMED_LEAVES: f64 = 1e-3;

/// Under rounding noise, an edit is named if it leaves less than this share of the error that stays under nudges.
pub const NAMED_LEAVES_OF_NOISE: f64 = 0.03;

/// What a hypothesis leaves is counted beyond this many deviations of the tight budget.
pub const SLACK_DEVIATIONS: f64 = 3.0;

/// One of dozens of hypotheses can reproduce fewer elements than this by chance.
pub const MIN_REPRODUCED: usize = 8;

/// A name needs this many wrong elements in all runs together, as a scalar has in four.
pub const MIN_NAMED: usize = 4;

/// A fitted number is a rounded constant if it is within this share of a rounding of one.
pub const SAME_ROUNDING: f64 = 1.0 / 32.0;

/// A form's budget must be this much wider than the one that was broken, or the form changes nothing.
pub const WIDER_BUDGET: f64 = 1.5;

/// An error that fills less of a form's budget than this, as a root mean square of `z`, is no evidence for it.
pub const MIN_FILL: f64 = 0.003;

/// TF32 passes, so an error must fill more of its budget.
pub const MIN_TF32_FILL: f64 = 0.05;

/// A saturated accumulator gives at most this share of the true sum.
pub const STALLED: f64 = 0.9;

/// A form such as `1 + tanh(x)` errs by up to this many wide roundings of a typical result.
pub const LOST_ROUNDINGS: f64 = 4.0;

/// Lost digits are small beside the output's typical value.
pub const LOST_SHARE: f64 = 0.5;

// Probes.

/// A probe has shown nothing new if its errors are at most this multiple of those on the given inputs.
pub const SAME_LEVEL: f64 = 1.5;

/// The level of one rounding, in units of the format's roundoff. Every harmless budget has that much.
pub const ROUNDING_LEVEL: f64 = 0.4;

/// Fewer elements than this give no level of their own, and no correlation.
pub const MIN_AVERAGED: usize = 64;

/// Where more than this share of a probe's elements have a budget as large as themselves, a closer budget is needed.
pub const MAX_WIDE_SHARE: f64 = 0.9;

/// Inputs show an edit if it moves an element by this many roundings, or by this share, whichever is more.
pub const VISIBLE_ROUNDINGS: f64 = 16.0;
pub const VISIBLE_SHARE: f64 = 1e-4;

// Patterns.

/// A region is named only if chance would put all offenders in it less often than this.
pub const CHANCE: f64 = 1e-3;

// Quantisation schemes. A cost is the error of the scheme's simulation, as a root mean square of `z`.

/// Right kernels differ in their blocks, scales and order, and stay under this multiple of the cost.
pub const NOISE_LIMIT: f64 = 1.4;

/// One row or column stays under this multiple.
pub const LINE_LIMIT: f64 = 1.75;

/// A simulation that happens to be nearly exact, as on few or round values, still counts as this cost.
pub const MIN_COST: f64 = 0.6;

/// An error under this share of a scheme's cost is no sign of that scheme. One factor alone costs 0.7.
pub const MIN_COST_SHARE: f64 = 0.5;

/// Clipping and flushing shrink results. Other right kernels shrink them by up to this share of their noise more.
pub const SLOPE_SHARE: f64 = 0.25;

/// A scheme is offered to the user only if its simulation takes away this share of the error's energy.
pub const SCHEME_REPRODUCES: f64 = 0.4;

/// Under quantisation noise, an edit accuses if it leaves less than this share of the error's energy.
pub const EDIT_LEAVES_OF_NOISE: f64 = 0.7;

// Linear algebra.

/// Up to this multiple of the backward-error bound a residual is lost digits: it is still under a thousandth in float32.
pub const LOSSY_BREACH: f64 = 300.0;

// Random references.

/// With its deviation known from 32 runs, chance takes a statistic this far once in 100 million times.
pub const CHANCE_DEVIATIONS: f64 = 8.0;

/// With fewer random elements the statistics are too far from normal to accuse.
pub const MIN_RANDOM: usize = 256;

/// A value is a possible one within this many roundings of itself, and this many wide ones of a typical value.
pub const RANDOM_ROUNDINGS: f64 = 6.0;
pub const RANDOM_WIDE_ROUNDINGS: f64 = 64.0;

// The sampled basis.

/// A truth that is noisier than this many float32 roundings, and than half a rounding of the storage format,
/// was not computed in float64 and is no truth.
pub const NOISIEST_TRUTH: f64 = 256.0;

/// Three roundings can move a result this many ulps: its own by half of one, and each before by up to one.
pub const FEW_ULPS: f64 = 2.5;
