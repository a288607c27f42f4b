/* AVX-512 intrinsics in plain C, from SIMDe, with those that it lacks. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <string.h>

typedef uint16_t __mmask16;
typedef int32_t sixteen __attribute__((vector_size(64)));

#define _mm512_cvtepi32_ps(v) __builtin_convertvector((sixteen)(v), __m512)
#define _mm512_cvtepu8_epi16(v) (_mm512_cvtepi8_epi16(v) & _mm512_set1_epi16(255))
#define _mm512_permutevar_ps(v, lanes) \
    __builtin_shuffle(v, ((sixteen)(lanes) & 3) | (sixteen){0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12})

static inline __m512 _mm512_cvtph_ps(__m256i v) {
    __m256 halves[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(v)), _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1))};
    return _mm512_loadu_ps(halves);
}

static inline __m256 _mm512_extractf32x8_ps(__m512 v, int half) { return _mm256_loadu_ps((const float *)&v + 8 * half); }

static inline __m512i _mm512_maskz_loadu_epi32(__mmask16 mask, const void *from) {
    int32_t words[16] = {0};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) memcpy(words + i, (const char *)from + 4 * i, 4);
    return _mm512_loadu_si512(words);
}

static inline __m512i _mm512_mulhi_epu16(__m512i a, __m512i b) {
    uint16_t left[32], right[32];
    _mm512_storeu_si512(left, a), _mm512_storeu_si512(right, b);
    for (int i = 0; i < 32; i++) left[i] = (uint16_t)((uint32_t)left[i] * right[i] >> 16);
    return _mm512_loadu_si512(left);
}

static inline float _mm512_reduce_add_ps(__m512 v) {
    float sum = 0;
    for (int i = 0; i < 16; i++) sum += v[i];
    return sum;
}

/* The kernels give it only values that bfloat16 holds. */
static inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    uint16_t halves[32];
    for (int i = 0; i < 16; i++) halves[i] = (uint16_t)(((sixteen)low)[i] >> 16), halves[16 + i] = (uint16_t)(((sixteen)high)[i] >> 16);
    return (__m512bh)_mm512_loadu_si512(halves);
}

static inline uint64_t _pdep_u64(uint64_t bits, uint64_t places) {
    uint64_t out = 0;
    for (; places; places &= places - 1, bits >>= 1) out |= bits & 1 ? places & -places : 0;
    return out;
}
