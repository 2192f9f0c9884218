/* The kernels, for every dtype. The angles of a few positions go into a tile that stays in cache, and the
 * tile is applied to every slice, so each tensor is read once and written once and no table is ever in memory. */
#include "vector.h"
#include "waves.h"

#define TILE_BYTES 32768
#define PREFETCH_BYTES 2048 /* how far ahead */
/* 16-bit input of up to so many bytes is in the processor's cache, where prefetching only slows the arithmetic. */
#define CACHED_BYTES (8 << 20)
#define CACHE_LINE 64

enum kernel { WRITE, ADD, ROTATE_INTERLEAVED, ROTATE_HALF };

/* The same row of one slice or of two neighbours. Two halve the loads of the waves. */
struct rows {
    const char *in;
    char *out;
    struct axis slices;
};

/* `w` is a vector of waves, which in a rotation holds a (sine, cosine) for each pair. */
INLINE vec apply_one(enum kernel kernel, enum dtype dtype, const char *in, vec w, real input_scale, struct span span) {
    if (kernel == WRITE) return w;
    const vec x = load(dtype, in, span);
    if (kernel == ADD) return w + x * input_scale;
    return fused(x, SHUFFLE(w, w, ODDS_TWICE), SHUFFLE(x, x, SWAP_PAIRS) * negate_evens(SHUFFLE(w, w, EVENS_TWICE)));
}

/* Up to two vectors of adjacent channels. */
INLINE void apply_adjacent(enum kernel kernel, enum dtype dtype, struct rows rows, const real *wave, real input_scale,
                           int64_t first, int64_t count) {
    const struct span low = {first, MIN(count, LANES)}, high = {first + low.count, count - low.count};
    const vec w_low = read_reals(wave + low.first), w_high = read_reals(wave + high.first);
    for (int64_t n = 0; n < rows.slices.size; n++, rows.in += rows.slices.in, rows.out += rows.slices.out)
        store(dtype, rows.out, low, apply_one(kernel, dtype, rows.in, w_low, input_scale, low), high,
              apply_one(kernel, dtype, rows.in, w_high, input_scale, high));
}

/* Up to one vector of pairs whose members are `pairs` channels apart. */
INLINE void turn_halves(enum dtype dtype, const char *in, vec sine, vec cosine, int64_t pairs, struct span span, vec *u,
                        vec *v) {
    const vec x = load(dtype, in, span), y = load(dtype, in, (struct span){pairs + span.first, span.count});
    *u = fused(-y, sine, x * cosine), *v = fused(x, sine, y * cosine);
}

/* Up to two vectors of them, so that each half of a 16-bit row is written in whole vectors. */
INLINE void rotate_halves(enum dtype dtype, struct rows rows, const real *wave, int64_t pairs, int64_t first,
                          int64_t count) {
    const struct span a = {first, MIN(count, LANES)}, b = {first + a.count, count - a.count};
    const struct span far_a = {pairs + a.first, a.count}, far_b = {pairs + b.first, b.count};
    const vec sine_a = read_reals(wave + a.first), cosine_a = read_reals(wave + far_a.first);
    const vec sine_b = read_reals(wave + b.first), cosine_b = read_reals(wave + far_b.first);
    for (int64_t n = 0; n < rows.slices.size; n++, rows.in += rows.slices.in, rows.out += rows.slices.out) {
        vec u_a, v_a, u_b, v_b;
        turn_halves(dtype, rows.in, sine_a, cosine_a, pairs, a, &u_a, &v_a);
        if (!b.count) {
            store(dtype, rows.out, a, u_a, far_a, v_a);
            continue;
        }
        turn_halves(dtype, rows.in, sine_b, cosine_b, pairs, b, &u_b, &v_b);
        store(dtype, rows.out, a, u_a, b, u_b), store(dtype, rows.out, far_a, v_a, far_b, v_b);
    }
}

/* The waves of `count` positions of one row, `pitch` values apart, and the slices that are to take them. */
struct tile {
    real *values;
    int64_t pitch, row, first, count, part, parts;
};

/* What is the same for every row of a tile. It is a copy, since any store might otherwise change the job. */
struct pass {
    int64_t pairs, changed, kept_bytes;
    real input_scale;
    bool prefetches;
};

/* `count` rows, `step` apart, of the slices in `rows`. The next such run starts `jump` after this one.
 * `ragged` rows end on part of a vector, or on channels that a rotation passes through. */
INLINE void apply_run(enum kernel kernel, enum dtype dtype, bool ragged, struct pass pass, struct rows rows,
                      struct axis step, struct axis jump, const real *wave, int64_t wave_step) {
    const int64_t bytes = pass.changed * size_of(dtype), ahead = MAX(1, PREFETCH_BYTES / MAX(bytes, 1));
    for (int64_t left = step.size; left--; rows.in += step.in, rows.out += step.out, wave += wave_step) {
        if (kernel >= ROTATE_INTERLEAVED && pass.prefetches) {
            /* The processor's own prefetcher loses track at the end of each run, and between half rows. */
            const bool within = left >= ahead;
            const char *in = rows.in + (within ? ahead * step.in : jump.in + (ahead - step.size) * step.in);
            char *out = rows.out + (within ? ahead * step.out : jump.out + (ahead - step.size) * step.out);
            for (int64_t n = 0; n < rows.slices.size; n++, in += rows.slices.in, out += rows.slices.out)
                for (int64_t byte = 0; byte < bytes; byte += CACHE_LINE)
                    __builtin_prefetch(in + byte), __builtin_prefetch(out + byte, 1);
        }
#define HALVES(k, count) rotate_halves(dtype, rows, wave, pass.pairs, k, count)
#define ADJACENT(k, count) apply_adjacent(kernel, dtype, rows, wave, pass.input_scale, k, count)
        if (kernel == ROTATE_HALF) IN_STRIDES(pass.pairs, 2 * LANES, ragged, HALVES);
        else IN_STRIDES(pass.changed, 2 * LANES, ragged, ADJACENT);
        for (int64_t n = 0; ragged && pass.kept_bytes && rows.in != rows.out && n < rows.slices.size; n++)
            memmove(rows.out + n * rows.slices.out + bytes, rows.in + n * rows.slices.in + bytes, pass.kept_bytes);
    }
}

/* Where a tile starts in one slice of the input and of the output. */
INLINE struct axis offsets_of(const struct operand *x, struct tile tile, int64_t slice) {
    int64_t outer = slice / x->inner.size, index = slice % x->inner.size;
    int64_t from = tile.row * x->row.in + tile.first * x->position.in + index * x->inner.in;
    int64_t to = tile.row * x->row.out + tile.first * x->position.out + index * x->inner.out;
    for (int d = x->outer_dims - 1; d >= 0; outer /= x->outer[d--].size)
        from += outer % x->outer[d].size * x->outer[d].in, to += outer % x->outer[d].size * x->outer[d].out;
    return (struct axis){1, from, to};
}

INLINE struct axis times(struct axis axis, int64_t size, int64_t factor) {
    return (struct axis){size, axis.in * factor, axis.out * factor};
}

INLINE void apply_tile(enum kernel kernel, enum dtype dtype, bool ragged, const struct job *job,
                       const struct operand *x, const struct tile tile) {
    const int64_t changed = kernel <= ADD ? job->width : 2 * job->pairs;
    const struct pass pass = {job->pairs, changed, (job->width - changed) * size_of(dtype), (real)job->input_scale,
                              size_of(dtype) > 2 || job->bytes > CACHED_BYTES};
    const struct axis inner = x->inner, position = x->position;
    const int64_t slices = x->outer_size * inner.size, end = slices * (tile.part + 1) / tile.parts;
    /* A run goes along the tile, or across the slices if the tile is one position. */
    const bool across = tile.count == 1;

    for (int64_t slice = slices * tile.part / tile.parts; slice < end;) {
        const struct axis at = offsets_of(x, tile, slice);
        const char *in = kernel == WRITE ? x->out : x->in + at.in;
        const int64_t neighbours = MIN(inner.size - slice % inner.size, end - slice);
        const int64_t together = kernel >= ROTATE_INTERLEAVED && neighbours > 1 ? 2 : 1;
        const int64_t runs = across ? neighbours / together : 1;
        slice += runs * together;

        const struct axis step = across ? times(inner, runs, together) : times(position, tile.count, 1);
        const struct axis jump = times(inner, 1, runs * together);
#define RUN(count) apply_run(kernel, dtype, ragged, pass, (struct rows){in, x->out + at.out, times(inner, count, 1)}, \
                             step, jump, tile.values, across ? 0 : tile.pitch)
        if (together == 2) RUN(2);
        else RUN(1);
    }
}

#include "score.h"

/* These two pass constants on, so that the compiler makes one loop for each kernel and dtype. */
INLINE void choose_kernel(enum dtype dtype, const struct job *job, const struct operand *x, struct tile tile) {
    const bool ragged = job->pairs % (job->layout == INTERLEAVED ? LANES : 2 * LANES) || job->width != 2 * job->pairs;
    if (job->queries) score_tile(dtype, job, tile);
    else if (!x->in) apply_tile(WRITE, dtype, true, job, x, tile);
    else if (!job->rotation) apply_tile(ADD, dtype, true, job, x, tile);
    else if (job->layout == INTERLEAVED && ragged) apply_tile(ROTATE_INTERLEAVED, dtype, true, job, x, tile);
    else if (job->layout == INTERLEAVED) apply_tile(ROTATE_INTERLEAVED, dtype, false, job, x, tile);
    else if (ragged) apply_tile(ROTATE_HALF, dtype, true, job, x, tile);
    else apply_tile(ROTATE_HALF, dtype, false, job, x, tile);
}

static __attribute__((noinline)) void choose_dtype(const struct job *job, const struct operand *x, struct tile tile) {
    if (sizeof(real) == 8) choose_kernel(FLOAT64, job, x, tile);
    else if (job->dtype == FLOAT32) choose_kernel(FLOAT32, job, x, tile);
    else if (job->dtype == FLOAT16) choose_kernel(FLOAT16, job, x, tile);
    else choose_kernel(BFLOAT16, job, x, tile);
}

/* Where the slices of one position lie side by side, as in (batch, seq, heads, dim), one position at a time walks
 * through memory in order. */
static int64_t tile_length(const struct job *job, int64_t pitch) {
    const struct operand *x = job->operands;
    if (x->inner.size > 1 && x->inner.out < x->position.out) return 1;
    return MIN(job->length, MAX(1, TILE_BYTES / (pitch * (int64_t)sizeof(real))));
}

static struct sink sink_at(const struct job *job, int64_t row, int64_t position) {
    const struct operand *x = job->operands;
    const char *in = x->in ? x->in + row * x->row.in + position * x->position.in : NULL;
    char *out = x->out + row * x->row.out + position * x->position.out;
    return (struct sink){(real *)out, (const real *)in, (real)job->input_scale};
}

bool WORK(const struct job *job, int thread, int threads) {
    struct waves waves = {.padded = (job->pairs + LANES - 1) / LANES * LANES};
    /* The sinusoid of an odd width may end on a zero channel that no pair fills. */
    const int64_t zeros = !job->rotation && job->width > 2 * waves.padded ? LANES : 0;
    const int64_t pitch = 2 * waves.padded + zeros;
    const int64_t span = tile_length(job, pitch), tile_size = span * pitch + 2 * LANES; /* a last vector overhangs */

    const size_t phase_bytes = waves.padded * sizeof(uint64_t), line = CACHE_LINE;
    char *memory = malloc(line + phase_bytes + (tile_size + 2 * waves.padded * (1 + STEPS)) * sizeof(real));
    if (!memory) return false;
    waves.phases = (uint64_t *)(memory + line - (uintptr_t)memory % line);
    struct tile tile = {.values = (real *)(waves.phases + waves.padded), .pitch = pitch};
    waves.anchor = tile.values + tile_size, waves.steps = waves.anchor + 2 * waves.padded;
    memset(waves.phases, 0, phase_bytes + tile_size * sizeof(real));

    /* Threads share out the tiles; where those are few, as in decoding, they share out the slices of each. */
    const int64_t per_row = (job->length + span - 1) / span, tiles = job->rows * per_row;
    const int64_t slices = job->operands->outer_size * job->operands->inner.size;
    const bool by_slice = tiles < 4 * threads && slices >= threads;
    /* A sinusoid that only one slice takes, and that needs no rounding or cutting, skips the tile. */
    const bool direct = !job->rotation && slices == 1 && job->dtype == REAL && job->width == 2 * job->pairs;
    tile.part = by_slice ? thread : 0, tile.parts = by_slice ? threads : 1;
    const int64_t begin = by_slice ? 0 : tiles * thread / threads;
    const int64_t end = by_slice ? tiles : tiles * (thread + 1) / threads;

    for (int64_t i = begin; i < end; i++) {
        tile.row = i / per_row, tile.first = i % per_row * span, tile.count = MIN(span, job->length - tile.first);
        const int64_t token = (job->positions_per_row ? tile.row * job->length : 0) + tile.first;
        enter_row(job, &waves, tile.row);
        for (int64_t t = 0; t < tile.count; t++) {
            struct sink sink = {.out = tile.values + t * pitch};
            fill_row(job, &waves, token + t, direct ? sink_at(job, tile.row, tile.first + t) : sink);
        }
        for (int n = 0; n < job->count && !direct; n++) choose_dtype(job, job->operands + n, tile);
    }
    free(memory);
    return true;
}
