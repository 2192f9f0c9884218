/* Each key's dot product with a few queries, as if the key had been rotated first. No rotated key is written. */

INLINE real sum_of_lanes(vec v) {
#if defined(AVX512)
    return _mm512_reduce_add_ps(v);
#else
    real sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
#endif
}

INLINE real score_key(enum dtype dtype, bool interleaved, int64_t pairs, int64_t width, const char *key,
                      const char *query, const real *wave) {
    vec sum = {0}, u, v;
#define ADJACENT_PAIRS(k, count)                                                                                       \
    sum = fused(apply_one(ROTATE_INTERLEAVED, dtype, key, read_reals(wave + k), 1, (struct span){k, count}),           \
                load(REAL, query, (struct span){k, count}), sum)
#define HALF_PAIRS(k, count)                                                                                           \
    turn_halves(dtype, key, read_reals(wave + k), read_reals(wave + pairs + k), pairs, (struct span){k, count}, &u, &v), \
        sum += u * load(REAL, query, (struct span){k, count}) + v * load(REAL, query, (struct span){pairs + k, count})
#define UNROTATED(k, count)                                                                                            \
    sum = fused(load(dtype, key, (struct span){2 * pairs + k, count}),                                                 \
                load(REAL, query, (struct span){2 * pairs + k, count}), sum)
    if (interleaved) IN_STRIDES(2 * pairs, LANES, true, ADJACENT_PAIRS);
    else IN_STRIDES(pairs, LANES, true, HALF_PAIRS);
    IN_STRIDES(width - 2 * pairs, LANES, true, UNROTATED);
    return sum_of_lanes(sum);
}

/* The keys are (batch, heads, length, width). The queries are (batch, heads, group, width) and the scores (batch, heads,
 * group, length), both contiguous. */
INLINE void score_tile(enum dtype dtype, const struct job *job, const struct tile tile) {
    const struct operand *x = job->operands;
    const int64_t pairs = job->pairs, width = job->width, length = job->length, group = job->group;
    const int64_t slices = x->outer_size * x->inner.size, step = x->position.in, bytes = width * size_of(dtype);
    const bool interleaved = job->layout == INTERLEAVED;
    for (int64_t slice = slices * tile.part / tile.parts; slice < slices * (tile.part + 1) / tile.parts; slice++) {
        const struct axis at = offsets_of(x, tile, slice);
        const int64_t first_query = at.out / (int64_t)sizeof(real) / length;
        const real *queries = (const real *)job->queries + first_query * width;
        real *scores = (real *)(x->out + at.out);
        const char *key = x->in + at.in;
        for (int64_t t = 0; t < tile.count; t++, key += step) {
            for (int64_t byte = 0; byte < bytes; byte += CACHE_LINE) __builtin_prefetch(key + PREFETCH_BYTES + byte);
            for (int64_t g = 0; g < group; g++)
                scores[g * length + t] = score_key(dtype, interleaved, pairs, width, key,
                                                   (const char *)(queries + g * width), tile.values + t * tile.pitch);
        }
    }
}
