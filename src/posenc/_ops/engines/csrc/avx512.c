/* float32 arithmetic with AVX-512 and its bfloat16 conversion. module.c calls it only where the processor has them. */
#include "job.h"

#ifdef HAS_AVX512_BUILD
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16,fma")
#endif

typedef float real;
#define AVX512
#define LANES 16
#define WORK work_avx512
#include "body.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
