/* The sines and cosines of one position, written in the job's layout. angles.py explains phases and turns.
 *
 * An integer position is split into a multiple of STEPS (its anchor) and a remainder (its step), and the two angles
 * are added. Neighbouring positions share the anchor and the steps recur, so most rows cost four multiplications a
 * pair. The split depends on the position alone: a row has the same bits at any offset and on any number of threads. */
#define STEPS 16
#define RADIANS_PER_PHASE (6.283185307179586476925 * 0x1p-64)

/* What one thread remembers during one call. A set of angles is `padded` sines, then `padded` cosines. */
struct waves {
    int64_t padded;
    const int64_t *turns;
    uint64_t *phases, anchor_position;
    real *anchor, *steps;
    bool has_anchor, has_step[STEPS];
};

INLINE void sin_cos(const uint64_t *phases, vec *sine, vec *cosine) {
#ifdef DOUBLE
    for (int i = 0; i < LANES; i++) {
        double angle = (double)(int64_t)phases[i] * RADIANS_PER_PHASE;
        (*sine)[i] = sin(angle), (*cosine)[i] = cos(angle);
    }
#else
    u64 phase;
    memcpy(&phase, phases, sizeof phase);
    u32 high = __builtin_convertvector(phase >> 32, u32), low = __builtin_convertvector(phase, u32);
    /* Take off the nearest quarter turn, which leaves |x| <= pi/4. */
    u32 quarter = (high + (1u << 29)) >> 30;
    vec x = __builtin_convertvector((i32)(high - (quarter << 30)), vec) * (real)(RADIANS_PER_PHASE * 0x1p32) +
            __builtin_convertvector((i32)(low >> 8), vec) * (real)(RADIANS_PER_PHASE * 0x1p8);
    /* Taylor series; the first terms left out are below 2e-9. */
    vec z = x * x;
    vec s = x + x * z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880))));
    vec c = 1 + z * (-1.f / 2 + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320 + z * (-1.f / 3628800)))));
    /* A quarter turn takes (sin, cos) to (cos, -sin). */
    u32 odd = -(quarter & 1);
    *sine = (vec)(choose(odd, (u32)c, (u32)s) ^ (quarter & 2) << 30);
    *cosine = (vec)(choose(odd, (u32)s, (u32)c) ^ ((quarter + 1) & 2) << 30);
#endif
}

/* Add the phases of the coordinate `whole + part` on one axis; axis 0 starts from nothing. */
static void advance(const struct job *job, struct waves *waves, int64_t axis, uint64_t whole, double part) {
    const int64_t pairs = job->pairs, *fine = waves->turns + axis * pairs, *coarse = fine + job->axes * pairs;
    uint64_t *restrict phases = waves->phases, kept = axis ? UINT64_MAX : 0;
    for (int64_t k = 0; k < pairs; k++) phases[k] = (phases[k] & kept) + whole * (uint64_t)fine[k];
    for (int64_t k = 0; part != 0 && k < pairs; k++) {
        double turned = part * ((double)coarse[k] * 0x1p-33 + (double)(fine[k] & 0x7fffffff) * 0x1p-64);
        phases[k] += (uint64_t)(int64_t)((turned - (double)(int64_t)turned) * 0x1p63) << 1;
    }
}

static void evaluate(const struct waves *waves, real *angles) {
    for (int64_t k = 0, padded = waves->padded; k < padded; k += LANES) {
        vec sine, cosine;
        sin_cos(waves->phases + k, &sine, &cosine);
        write_reals(angles + k, sine), write_reals(angles + padded + k, cosine);
    }
}

static const real *step_angles(const struct job *job, struct waves *waves, uint64_t step) {
    real *angles = waves->steps + step * 2 * waves->padded;
    if (!waves->has_step[step]) {
        advance(job, waves, 0, step, 0), evaluate(waves, angles);
        waves->has_step[step] = true;
    }
    return angles;
}

/* The coordinate at `index` of the job's positions, plus the offset. False if it is NaN or beyond 2^62. */
static bool read_coordinate(const struct job *job, int64_t index, uint64_t *whole, double *part) {
    *whole = (uint64_t)job->offset, *part = 0;
    if (!job->fractional) {
        *whole += job->positions ? ((const uint64_t *)job->positions)[index] : (uint64_t)index;
        return true;
    }
    double coordinate = ((const double *)job->positions)[index];
    if (!(fabs(coordinate) < 0x1p62)) return false;
    *whole += (uint64_t)(int64_t)coordinate, *part = coordinate - (double)(int64_t)coordinate;
    return true;
}

/* Make waves->anchor ready for a token, and return the step that is left to add; NULL if it has no valid position. */
static const real *locate(const struct job *job, struct waves *waves, int64_t token) {
    uint64_t whole;
    double part;
    for (int64_t axis = 0; axis < job->axes; axis++) {
        if (!read_coordinate(job, token * job->axes + axis, &whole, &part)) return NULL;
        if (job->axes == 1 && part == 0) {
            uint64_t step = whole % STEPS;
            if (!waves->has_anchor || waves->anchor_position != whole - step) {
                advance(job, waves, 0, whole - step, 0), evaluate(waves, waves->anchor);
                waves->has_anchor = true, waves->anchor_position = whole - step;
            }
            return step_angles(job, waves, step);
        }
        advance(job, waves, axis, whole, part);
    }
    evaluate(waves, waves->anchor);
    waves->has_anchor = false;
    return step_angles(job, waves, 0);
}

/* Where a row of waves goes. If `in` is not NULL, that row is scaled and added on the way. */
struct sink {
    real *out;
    const real *in;
    real input_scale;
};

INLINE void emit(struct sink sink, struct span span_a, vec a, struct span span_b, vec b) {
    if (sink.in) {
        a += load(REAL, (const char *)sink.in, span_a) * sink.input_scale;
        b += load(REAL, (const char *)sink.in, span_b) * sink.input_scale;
    }
    store(REAL, (char *)sink.out, span_a, a, span_b, b);
}

INLINE void emit_zipped(struct sink sink, int64_t first, int64_t count, vec evens, vec odds) {
    struct span low = {first, MIN(2 * count, LANES)}, high = {first + low.count, 2 * count - low.count};
    emit(sink, low, SHUFFLE(evens, odds, ZIP_LOW), high, SHUFFLE(evens, odds, ZIP_HIGH));
}

/* Write `count` pairs, from pair k on. */
INLINE void lay_out(enum layout layout, struct sink sink, int64_t pairs, int64_t k, int64_t count, vec s, vec c) {
    const struct span first = {k, count}, second = {pairs + k, count};
    if (layout == INTERLEAVED) emit_zipped(sink, 2 * k, count, s, c);
    else if (layout == SIN_COS) emit(sink, first, s, second, c);
    else emit(sink, first, c, second, s);
}

/* Run `step(k, count)` over `total` items, so that every call but the last has the constant count `stride`. */
#define IN_STRIDES(total, stride, has_tail, step)                                                                      \
    do {                                                                                                               \
        int64_t k_ = 0;                                                                                                \
        _Pragma("GCC unroll 2") for (; k_ <= (total) - (stride); k_ += (stride)) step(k_, (stride));                   \
        if ((has_tail) && k_ < (total)) step(k_, (total) - k_);                                                        \
    } while (0)

INLINE void add_angles(enum layout layout, bool has_gain, const struct job *job, const struct waves *waves,
                       const real *step, struct sink sink) {
    const int64_t pairs = job->pairs, padded = waves->padded;
    const real *anchor = waves->anchor, sin_gain = (real)job->sin_gain, cos_gain = (real)job->cos_gain;
#define STEP(k, count)                                                                                                 \
    do {                                                                                                               \
        vec s0 = read_reals(anchor + k), c0 = read_reals(anchor + padded + k);                                         \
        vec s1 = read_reals(step + k), c1 = read_reals(step + padded + k);                                             \
        vec s = clamp_to_unit(fused(s0, c1, c0 * s1)), c = clamp_to_unit(fused(-s0, s1, c0 * c1));                     \
        lay_out(layout, sink, pairs, k, count, has_gain ? s * sin_gain : s, has_gain ? c * cos_gain : c);              \
    } while (0)
    IN_STRIDES(pairs, LANES, true, STEP);
#undef STEP
}

static void read_tables(const struct job *job, int64_t token, real *row) {
    const int64_t pairs = job->pairs;
    const char *sines = (const char *)((const real *)job->sin + token * pairs);
    const char *cosines = (const char *)((const real *)job->cos + token * pairs);
    const struct sink sink = {.out = row};
#define PLAIN_NAN(v) (vec) choose((bits)(v == v), (bits)v, (bits)splat(NAN))
#define STEP(k, count)                                                                                                 \
    do {                                                                                                               \
        vec s = load(REAL, sines, (struct span){k, count}), c = load(REAL, cosines, (struct span){k, count});          \
        lay_out(job->layout, sink, pairs, k, count, PLAIN_NAN(s) * (real)job->sin_gain, PLAIN_NAN(c));                 \
    } while (0)
    IN_STRIDES(pairs, LANES, true, STEP);
#undef STEP
}

static void fill_row(const struct job *job, struct waves *waves, int64_t token, struct sink sink) {
    if (job->cos) return read_tables(job, token, sink.out);
    const real *step = locate(job, waves, token);
    const bool has_gain = job->sin_gain != 1 || job->cos_gain != 1;
    /* The branches that look alike let the compiler make a loop for each common case. */
    if (!step)
        for (int64_t c = 0; c < 2 * job->pairs; c++) sink.out[c] = NAN;
    else if (job->layout == INTERLEAVED && !has_gain && sink.in) add_angles(INTERLEAVED, false, job, waves, step, sink);
    else if (job->layout == INTERLEAVED && !has_gain) add_angles(INTERLEAVED, false, job, waves, step, sink);
    else if (job->layout == SIN_COS && !has_gain) add_angles(SIN_COS, false, job, waves, step, sink);
    else add_angles(job->layout, true, job, waves, step, sink);
}

/* Rows may have frequencies of their own, and then nothing remembered from the last row holds. */
static void enter_row(const struct job *job, struct waves *waves, int64_t row) {
    const int64_t *turns = job->turns_per_row ? job->turns + row * 2 * job->axes * job->pairs : job->turns;
    if (turns == waves->turns) return;
    waves->turns = turns, waves->has_anchor = false;
    memset(waves->has_step, 0, sizeof waves->has_step);
}
